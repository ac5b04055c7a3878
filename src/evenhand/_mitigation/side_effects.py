"""Side effects of a mitigation: harm to a group, and a large change in the selection rate."""

from collections.abc import Sequence
from typing import NamedTuple

from evenhand._mitigation.constraints import CONSTRAINTS
from evenhand._schema.policy import GroupOutcome, PolicyRecord
from evenhand._utils.text import format_group_name, join_words

# Indices into the rates of a `GroupOutcome`.
FPR_INDEX, TPR_INDEX, SELECTION_INDEX = range(3)
# Each rate's name, and the sign of a change for the worse. The selection rate is reported as the favourable rate.
_RATES = {
    TPR_INDEX: ("true positive rate (sensitivity)", -1),
    FPR_INDEX: ("false positive rate", 1),
    SELECTION_INDEX: ("favourable rate", -1),
}
_ERROR_RATE_INDICES = (TPR_INDEX, FPR_INDEX)
# The changes in a rate above which a group is listed, a rate is listed, and an error rate alone causes a warning.
NEGLIGIBLE_CHANGE, _NOTABLE_CHANGE, _SEVERE_CHANGE = 0.01, 0.03, 0.1
_LARGE_DIFFERENCE, _LARGE_RATIO = 0.05, 0.8


class _RateChange(NamedTuple):
    # Positive if the change is for the worse.
    harm: float
    group: list[str]
    before: float
    after: float


def is_large_change(before: float, after: float, min_difference: float = NEGLIGIBLE_CHANGE) -> bool:
    """Return whether a selection rate changes by 0.05, or either decision's rate changes by a ratio under 0.8.

    A change of at most `min_difference` is never large. A caller that tests for significance can set it to 0.
    """
    low, high = sorted((before, after))
    is_large_ratio = low < _LARGE_RATIO * high or 1 - high < _LARGE_RATIO * (1 - low)
    return bool(high - low > min_difference and (high - low >= _LARGE_DIFFERENCE or is_large_ratio))


def describe_group_losses(constraint: str, groups: Sequence[GroupOutcome], favourable: int | None) -> str:
    """Describe the groups that get the `favourable` decision much less often. Return "" if there are none."""
    if favourable is None:
        return ""
    return _describe_harm(constraint, groups, [_get_adverse_error_index(favourable), SELECTION_INDEX], favourable)


def describe_error_increases(constraint: str, groups: Sequence[GroupOutcome], favourable: int | None) -> str:
    """Describe large increases in errors that `describe_group_losses` does not cover. Return "" if there are none."""
    indices = [i for i in _ERROR_RATE_INDICES if favourable is None or i != _get_adverse_error_index(favourable)]
    return _describe_harm(constraint, groups, indices, favourable)


def describe_new_harm(record: PolicyRecord, groups: Sequence[GroupOutcome], favourable: int | None) -> str:
    """Describe a kind of harm that `groups` show and the policy's fitting rows did not. Return "" if there is none."""
    for describe_harm in (describe_group_losses, describe_error_increases):
        harm = describe_harm(record.constraint, groups, favourable)
        if harm and not describe_harm(record.constraint, record.fit.groups, record.favourable_class):
            return harm
    return ""


def _get_adverse_error_index(favourable: int | None) -> int:
    """Return the index of the rate whose errors deny a person the favourable decision."""
    return FPR_INDEX if favourable == 0 else TPR_INDEX


def _list_changes(groups: Sequence[GroupOutcome], rate_index: int, favourable: int | None) -> list[_RateChange]:
    """List the change in each group in which the rate is defined, by descending harm."""
    changes, (_, sign) = [], _RATES[rate_index]
    for outcome in groups:
        before, after = outcome.before[rate_index], outcome.after[rate_index]
        if before is None or after is None:
            continue
        if rate_index == SELECTION_INDEX and favourable == 0:
            before, after = 1 - before, 1 - after
        changes.append(_RateChange(sign * (after - before), outcome.group, before, after))
    return sorted(changes, reverse=True)


def _describe_harm(
    constraint: str, groups: Sequence[GroupOutcome], rate_indices: Sequence[int], favourable: int | None
) -> str:
    """Describe every notable change for the worse in `rate_indices`, or return "" if none is serious.

    A change is serious if it levels down (a constrained rate worsens for some group and improves for none), or if it
    is a severe increase in errors.
    """
    is_constrained = CONSTRAINTS[constraint].quantities.any(axis=0)
    clauses, is_serious = [], False
    for index in rate_indices:
        changes = _list_changes(groups, index, favourable)
        if not changes:
            continue
        max_harm, min_harm, is_error_rate = changes[0].harm, changes[-1].harm, index in _ERROR_RATE_INDICES
        # If both error rates are constrained, one is traded for the other, and only the adverse one can level down.
        is_traded = is_error_rate and index != _get_adverse_error_index(favourable) and is_constrained[1 - index]
        can_level_down = bool(is_constrained[index] and not is_traded)
        is_levelled_down = can_level_down and max_harm > NEGLIGIBLE_CHANGE and min_harm > -NEGLIGIBLE_CHANGE / 2
        is_serious |= is_levelled_down or (is_error_rate and max_harm > _SEVERE_CHANGE)
        if is_levelled_down or ((is_error_rate or can_level_down) and max_harm > _NOTABLE_CHANGE):
            name, sign = _RATES[index]
            worsens, improves = ("rises", "falls") if sign > 0 else ("falls", "rises")
            details = [
                f"from {change.before:.0%} to {change.after:.0%} for {format_group_name(change.group)}"
                for change in changes
                if change.harm > NEGLIGIBLE_CHANGE
            ]
            clause = f"the {name} {worsens} {join_words(details, 3)}"
            clauses.append(f"{clause}, and {improves} for no group" if is_levelled_down else clause)
    return "; ".join(clauses) if is_serious else ""
