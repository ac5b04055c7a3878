"""Rejects a group column that identifies rows, since a report would list each person beside their decision."""

from collections.abc import Collection

from evenhand._utils.exceptions import InputError, quote_value

# Below either minimum, the single-row values are a very small table or a long tail of rare groups.
_MIN_SINGLE_ROW_VALUES, _MIN_SINGLE_ROW_PROPORTION = 20, 0.1


def reject_identifier(column: str, value_counts: Collection[int]) -> None:
    """Raise `InputError`, naming no value, if most values of `column` have one row."""
    single_count = sum(count == 1 for count in value_counts)
    min_count = max(_MIN_SINGLE_ROW_VALUES, _MIN_SINGLE_ROW_PROPORTION * sum(value_counts))
    if single_count >= min_count and single_count > len(value_counts) / 2:
        raise InputError(
            f"column {quote_value(column)} looks like an identifier: most of its values have one row. Use a column of "
            "groups, or bin a numeric column with --bins (in Python, bins=)."
        )
