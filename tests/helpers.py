"""Generators of synthetic predictions, and lookups and assertions for audit results."""

import numpy as np
import polars as pl
from scipy.special import expit, softmax

import evenhand as eh

# The measures that are approximated from histograms when rows are streamed.
RANKING_MEASURES = ("average_precision", "auroc", "roc")
TWO_GROUPS = {"g": ["A", "A", "B", "B"]}


def generate_arrays(rows=400, members=4, seed=0, groups="AB", classes=2):
    """Generate (scores, labels, group values) from a model whose scores are shifted by group."""
    rng = np.random.default_rng(seed)
    group_codes = rng.integers(len(groups), size=rows)
    if classes == 2:
        signal = rng.normal(0.8 * group_codes / len(groups) - 0.3, 1.5)
        scores, labels = expit(signal + rng.normal(0, 0.7, (members, rows))), rng.random(rows) < expit(signal)
    else:
        signal = rng.normal(0, 1.5, (rows, classes))
        scores = softmax(signal + rng.normal(0, 0.7, (members, rows, classes)), axis=-1)
        labels = (signal + rng.gumbel(size=signal.shape)).argmax(axis=1)
    return scores, labels.astype(int), np.array(list(groups))[group_codes]


def generate_predictions(rows=400, members=4, seed=0, groups="AB", classes=2, **options):
    """Create `Predictions` from `generate_arrays`, with the group column g. `options` override its arguments."""
    scores, labels, group = generate_arrays(rows, members, seed, groups, classes)
    dims = ("member", "row", "class")[: scores.ndim]
    columns = groups if isinstance(groups, dict) else {"g": group}
    return eh.Predictions(scores, dims=dims, **{"labels": labels, "groups": columns} | options)


def find_rows(table, measure, **filters):
    """Return the rows of `table` for `measure` that match `filters`. A filter on an absent column is ignored."""
    filters = {"model": "ensemble", "label": None} | {name.rstrip("_"): value for name, value in filters.items()}
    if isinstance(filters.get("group"), str):
        filters["group"] = [filters["group"]]
    records = table if isinstance(table, list) else table.to_dicts()
    return [
        record
        for record in records
        if record["measure"] == measure
        and all(record.get(column, expected) == expected for column, expected in filters.items())
    ]


def get_row(table, measure, group, **filters):
    (match,) = find_rows(table, measure, group=group, **filters)
    return match


def get_estimate(result, measure, group, **filters):
    return get_row(result.groups, measure, group, **filters)["estimate"]


def get_finding(result, code):
    (match,) = [candidate for candidate in result.findings if candidate.code == code]
    return match


def assert_audits_equal(first, second, *, tolerance=1e-9, ignored_columns=(), skipped_measures=()):
    """Assert that two audits' tables agree, except for the `ignored_columns` and `skipped_measures`."""
    for table in ("groups", "gaps", "benefits", "curves"):
        left_rows, right_rows = (
            [
                record
                for record in result._document[table]
                if not {record["measure"], record.get("curve")} & set(skipped_measures)
            ]
            for result in (first, second)
        )
        assert len(left_rows) == len(right_rows)
        for left, right in zip(left_rows, right_rows, strict=True):
            for name in left.keys() - set(ignored_columns):
                if left[name] != right[name]:
                    numbers = [np.array(record[name], dtype=float) for record in (left, right)]
                    assert np.allclose(*numbers, rtol=tolerance, atol=tolerance, equal_nan=True), (name, left, right)


def make_feature_table(rows=400, seed=0):
    """Generate numeric, categorical and partly missing features, with a label that depends on `x` and `colour`."""
    rng = np.random.default_rng(seed)
    x, colour = rng.normal(size=rows), rng.choice(["red", "green", ""], rows)
    label = np.where(2 * x + 2 * (colour == "red") + rng.normal(0, 0.5, rows) > 0.6, "yes", "no")
    pay = np.where(rng.random(rows) < 0.1, "?", rng.integers(1000, 9000, rows).astype(str))
    return pl.DataFrame({"x": x, "colour": colour, "pay": pay, "sex": rng.choice(["F", "M"], rows), "y": label})


def compute_accuracy(model_predictions):
    return (eh.row_uncertainty(model_predictions)["decision"] == model_predictions.labels).mean()


def make_decisions_from_counts(labels=None, **groups):
    """Create 0/1 decisions from each group's (selected count, row count)."""
    decisions = np.concatenate([np.arange(rows) < selected for selected, rows in groups.values()])
    names = np.repeat(list(groups), [rows for _, rows in groups.values()])
    return eh.Predictions(decisions * 1.0, labels=labels, groups={"g": names})


def make_decisions_from_rates(*rates):
    """Create 0/1 decisions for two groups of 2,000 rows, with the given selection `rates`."""
    is_selected = np.concatenate([np.arange(2000) < 2000 * rate for rate in rates])
    return eh.Predictions(1.0 * is_selected, groups={"g": np.repeat(["A", "B"], 2000)})


TASK_TYPES = ("two classes", "more classes", "several labels", "regression")


def make_task_predictions(task_type, rows=900, members=3, seed=0, **options):
    """Create predictions for one of `TASK_TYPES`, with the group columns g, h and week.

    The rows are the same for every seed. `seed` draws the members, and a higher seed lowers group A's scores.
    """
    base_scores, labels, group = generate_arrays(rows, 1, 0, "ABC", 3 if task_type == "more classes" else 2)
    rng, row_indices = np.random.default_rng(seed), np.arange(rows)
    scores = base_scores ** rng.lognormal(0, 0.3, (members, *base_scores.shape[1:]))
    options = {"labels": labels, "groups": {"g": group, "h": row_indices % 2, "week": row_indices % 7 % 3}} | options
    if task_type == "more classes":
        return eh.Predictions(scores / scores.sum(axis=-1, keepdims=True), dims=("member", "row", "class"), **options)
    scores = scores ** np.where(group == "A", 1 + 2 * seed, 1)
    if task_type == "several labels":
        options["labels"] = {"x": labels, "y": labels[::-1]}
        return eh.Predictions(np.stack([scores, scores[:, ::-1]], axis=-1), dims=("member", "row", "output"), **options)
    if task_type == "regression":
        options |= {"scale": "value", "labels": labels + row_indices % 7 / 7, "variances": scores}
    return eh.Predictions(scores, **options)


def passes_lenient_gate(result):
    return result.passes(fail_on="worse" if isinstance(result, eh.Comparison) else "exceeds")
