"""`Finding`, `Diagnostic`, and the codes that they can have."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from evenhand._schema.check import VERDICT_ORDER, ChangeVerdict, Verdict

# Diagnostics that the input may be invalid. They are listed before any verdict.
INVALID_INPUT_CODES = (
    "files_disagree",
    "inverted_member",
    "identical_members",
    "opposed_members",
    "uninformed_member",
    "ordered_members",
    "no_score_under_half",
    "decisions_cut_the_scores",
    "similar_classes",
    "one_decision_for_all",
    "no_true_positives",
    "policy_fitted_on_these_rows",
)
# Diagnostics that a model's overall selection rate or performance changed, which qualify a comparison's verdicts.
OVERALL_CHANGE_CODES = ("selection_change", "lost_skill")
# In the order in which findings of one verdict are listed.
FINDING_CODES = (
    *INVALID_INPUT_CODES,
    *OVERALL_CHANGE_CODES,
    "alarm",
    "check",
    "pair_gap",
    "decision_gap",
    "even_decisions_uneven_uncertainty",
    "uncertainty_gap",
    "benefit_gap",
    "policy_gap",
    "low_coverage",
    "uneven_set_sizes",
    "referral_gap",
    "gap_change",
    "performance_change",
    "less_discriminatory_alternative",
    "past_horizon",
    "no_alarm",
    "new_groups",
    "returning_clusters",
    "subgroup",
    "no_subgroup",
    "gap_by_feature",
    "pooled_gap",
    "labels_missing_by_decision",
    "small_groups",
    "chance_level_scores",
    "intervals_off_level",
    "zero_aleatoric",
    "ties_at_the_cut",
    "unmatched_rows",
    "excluded_groups",
    "unknown_group",
    "unlabelled_rows",
    "weightless_rows",
    "merged_values",
    "similar_values",
    "missing_value_as_group",
    "empty_categories",
    "reference_not_heaviest",
    "numeric_groups",
    "clipped_probabilities",
)


@dataclass(frozen=True)
class Finding:
    """One conclusion of an analysis, or one diagnostic about its input.

    Attributes:
        code: A stable identifier of the kind of finding.
        verdict: The verdict, from confidence intervals adjusted for all tests of the analysis. None for most
            diagnostics.
        message: A description for people, including the numbers.
        evidence: The same values for programs.
    """

    code: str
    verdict: Verdict | ChangeVerdict | None
    message: str
    evidence: Mapping[str, Any]


@dataclass(frozen=True)
class Diagnostic:
    """A fact about the input that changes how the tests are to be read. It is also listed as a finding.

    Attributes:
        code: One of `FINDING_CODES`.
        evidence: The values that its message is formatted from.
        verdict: The verdict of its finding, if any.
        blocks_gate: Whether it makes the result's `passes` return False, for every value of `fail_on`.
    """

    code: str
    evidence: dict[str, Any] = field(default_factory=dict)
    verdict: Verdict | ChangeVerdict | None = None
    blocks_gate: bool = False


def get_finding_sort_key(finding: Finding) -> tuple[bool, bool, int, int]:
    """Return the sort key that lists the most important finding first."""
    return (
        finding.code not in INVALID_INPUT_CODES,
        finding.code not in OVERALL_CHANGE_CODES,
        VERDICT_ORDER.index(finding.verdict),
        FINDING_CODES.index(finding.code),
    )
