"""An audit's descriptive tables are built on first use, from the sums alone."""

import pickle

import numpy as np

import evenhand as eh
from tests.helpers import generate_arrays

TABLES = ("groups", "gaps", "benefits", "curves", "cutoffs", "impact")


def test_tables_ignore_later_changes_to_the_input_and_survive_a_process_pool():
    scores, labels, group = generate_arrays(members=3)
    weights = np.linspace(1, 2, len(labels))

    def run_audit():
        return eh.audit(eh.Predictions(scores, labels=labels, groups={"g": group}, weights=weights))

    reference = run_audit()
    expected = [reference.table(name) for name in TABLES]
    result = run_audit()
    scores[:], labels[:], weights[:] = 0.5, 0, 1
    copied = pickle.loads(pickle.dumps(result))  # noqa: S301
    for name, table in zip(TABLES, expected, strict=True):
        assert table.height
        assert (result.table(name).equals(table), copied.table(name).equals(table)) == (True, True)
