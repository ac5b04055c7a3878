"""Score columns that are not the members of one ensemble get a diagnostic, and real ensembles get none."""

import numpy as np
import pytest
from scipy.special import expit

import evenhand as eh
from evenhand._data.predictions import unwrap_predictions
from evenhand._measures.summary import MemberOrder
from tests.tables import SEX, make_quantile_table, make_two_label_table

MEMBER_DIAGNOSTICS = {"uninformed_member", "ordered_members"}


def get_member_diagnostics(result):
    return {
        finding.code: finding.evidence["members"] for finding in result.findings if finding.code in MEMBER_DIAGNOSTICS
    }


@pytest.mark.parametrize("read", [eh.read_predictions, eh.scan_predictions])
@pytest.mark.parametrize(
    ("make_table", "options", "expected"),
    [
        (make_two_label_table, {"scores": "prob_*"}, {"uninformed_member": ["prob_mass"]}),
        (make_quantile_table, {"scores": "q*", "scale": "value"}, {"ordered_members": ["q05", "q50", "q95"]}),
    ],
)
def test_member_diagnostic_comes_first_in_every_analysis(tmp_path, read, make_table, options, expected):
    make_table().with_columns(week=np.arange(600) // 300).write_csv(tmp_path / "a.csv")
    predictions = read(tmp_path / "a.csv", label="y", groups=["sex", "week"], **options)
    measure = "mean_residual" if "scale" in options else "accuracy"
    results = [
        eh.audit(predictions, by="sex"),
        eh.monitor(predictions, over="week", by="sex"),
        eh.search(predictions, among="sex", measure=measure),
    ]
    for result in [*results, eh.compare({"old": predictions, "new": predictions}, by="sex")]:
        assert get_member_diagnostics(result) == expected
        assert result.findings[0].code in expected


def test_quantiles_are_diagnosed_without_labels():
    predictions = eh.read_predictions(make_quantile_table(), scores=["q95", "q05"], scale="value", groups="sex")
    assert eh.audit(predictions).findings[0].code == "ordered_members"


def test_member_order_is_none_if_it_reverses_between_partitions():
    def get_order(*scores):
        predictions = eh.Predictions(np.array(scores), scale="value", groups={"g": ["A", "B", "A"]})
        return MemberOrder.from_rows(unwrap_predictions(predictions))

    low, high = [1.0, 2, 3], [2.0, 5, 4]
    assert get_order(low, high).merge(get_order(high, low)) is None
    assert get_order(low, low).merge(get_order(high, low)).is_above.tolist() == [[False, True], [False, False]]


@pytest.mark.parametrize("row_count", [12, 40, 400])
def test_ordinary_ensembles_have_no_member_diagnostic(row_count):
    rng = np.random.default_rng(row_count)
    for _ in range(5):
        x, groups = rng.normal(size=row_count), {"sex": SEX[:row_count]}
        y = x + rng.normal(size=row_count)
        lines = [
            np.polyval(np.polyfit(x[indices], y[indices], 1), x)
            for indices in rng.integers(row_count, size=(2, row_count))
        ]
        assert not get_member_diagnostics(
            eh.audit(eh.Predictions(np.array(lines), labels=y, scale="value", groups=groups))
        )
        scores = expit(rng.normal(x, [[0.1], [0.5], [1.5]]))
        assert not get_member_diagnostics(eh.audit(eh.Predictions(scores, labels=y > 0, groups=groups)))


@pytest.mark.parametrize(
    ("name", "label", "group"),
    [("adult_sex", "income-per-year", "sex"), ("propublica-recidivism_race", "two_year_recid", "sex")],
)
def test_published_ensembles_have_no_member_diagnostic(data, name, label, group):
    predictions = eh.read_predictions(data / f"wide/{name}_scores.csv", scores="score_*", label=label, groups=group)
    assert not get_member_diagnostics(eh.audit(predictions))
