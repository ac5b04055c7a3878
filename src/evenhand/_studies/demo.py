"""The demo: a deep ensemble's predictions of age from faces."""

import warnings
from pathlib import Path

from evenhand._api.audit import audit
from evenhand._api.result_types import Audit
from evenhand._io.readers import read_predictions
from evenhand._mitigation.mitigate import PolicyCaution, mitigate

_SAMPLE_DIRECTORY = Path(__file__).parent / "sample"
_DESCRIPTION = "Data: FairFace (Kärkkäinen and Joo, CC BY 4.0). The limits are chosen to illustrate."
_TITLE = "Demo audit of a FairFace age ensemble"
# The report lists these findings first, each prefixed with the subject of its paper.
_HIGHLIGHTS = {
    "benefit_gap": "Disparate benefits (Schweighofer et al.)",
    "uncertainty_gap": "Uncertainty-based fairness (Kuzucu et al.)",
}
_TOLERANCE = 0.1


def run_demo_audit() -> Audit:
    """Fit an equalized-odds policy on the bundled validation sample, and audit it on the test sample."""
    validation, test = (read_predictions(_SAMPLE_DIRECTORY / f"{name}.parquet") for name in ("validation", "test"))
    with warnings.catch_warnings(action="ignore", category=PolicyCaution):
        policy = mitigate(validation, by="gender", constraint="equalized_odds", tolerance=_TOLERANCE)
    result = audit(
        test, by="gender", policy=policy, validation=validation, title=_TITLE, tolerance=_TOLERANCE, benefit_tolerance=0
    )
    result._document["meta"] |= {"description": _DESCRIPTION, "highlights": _HIGHLIGHTS}
    return result
