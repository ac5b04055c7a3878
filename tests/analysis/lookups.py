"""Lookups in a result's table of tests and gates."""


def select_tests(result, **columns):
    """Return the rows of `result.tests` that have these values. A string `group` is a group of one column."""
    columns = {name.rstrip("_"): value for name, value in columns.items()}
    if isinstance(columns.get("group"), str):
        columns["group"] = [columns["group"]]
    return [row for row in result.tests.to_dicts() if row.items() >= columns.items()]


def get_test(result, **columns):
    """Return the only row that `select_tests` selects."""
    (row,) = select_tests(result, **columns)
    return row


def get_gates(result):
    """Return whether the lenient and the strict gate of an audit or a monitoring pass."""
    return result.passes(fail_on="exceeds"), result.passes(fail_on="inconclusive")
