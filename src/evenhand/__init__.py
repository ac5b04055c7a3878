"""Audit ensembles and Bayesian models for fairness."""

# Lazy imports keep `evenhand --help` from loading NumPy and polars.
from evenhand._utils.exceptions import EvenhandWarning, InputError
from evenhand._utils.version import VERSION as _VERSION
lazy from evenhand._api.audit import audit
lazy from evenhand._api.benefit_summary import BenefitSummary, summarize_benefits
lazy from evenhand._api.compare import compare
lazy from evenhand._api.monitor import monitor
lazy from evenhand._api.result_types import Audit, Comparison, Monitoring, Search, read_audit
lazy from evenhand._api.search import search
lazy from evenhand._data.predictions import Predictions
lazy from evenhand._io.readers import read_predictions, scan_predictions
lazy from evenhand._io.scan import Scan
lazy from evenhand._measures.custom import Measure
lazy from evenhand._measures.per_row import Consistency, consistency, row_uncertainty
lazy from evenhand._mitigation.mitigate import mitigate
lazy from evenhand._mitigation.policy import Policy, read_policy
lazy from evenhand._schema.check import Check
lazy from evenhand._schema.findings import Finding

__version__ = _VERSION
__all__ = [
    "Audit",
    "BenefitSummary",
    "Check",
    "Comparison",
    "Consistency",
    "EvenhandWarning",
    "Finding",
    "InputError",
    "Measure",
    "Monitoring",
    "Policy",
    "Predictions",
    "Scan",
    "Search",
    "audit",
    "compare",
    "consistency",
    "mitigate",
    "monitor",
    "read_audit",
    "read_policy",
    "read_predictions",
    "row_uncertainty",
    "scan_predictions",
    "search",
    "summarize_benefits",
]
