"""The per-row tables: `row_uncertainty` and `consistency`."""

import numpy as np
import pytest

import evenhand as eh
from tests.helpers import generate_arrays, generate_predictions, get_row


def test_row_uncertainty_matches_hand_calculation():
    data = eh.Predictions(
        [[0.2, 0.9], [0.8, 0.9]],
        labels=["yes", None],
        positive="yes",
        classes=["no", "yes"],
        ids=[7, 8],
        groups={"score": ["A", "B"]},
    )
    first, second = eh.row_uncertainty(data).to_dicts()
    assert [first[name] for name in ("id", "group_score", "decision")] == [7, "A", "no"]
    assert [first[name] for name in ("score", "aleatoric", "epistemic", "predictive")] == pytest.approx(
        [0.5, 0.32, 0.18, 0.5]
    )
    assert first["diversity"] == pytest.approx(np.log(0.5 / 0.4))
    assert (second["decision"], second["epistemic"], second["diversity"]) == ("yes", 0, None)


@pytest.mark.parametrize("k", [1, 10, 25])
@pytest.mark.parametrize("level_count", [2, 4, 1000])
def test_consistency_includes_tied_neighbours(k, level_count):
    scores, labels, group = generate_arrays(200)
    features = np.random.default_rng(0).integers(level_count, size=(200, 6 if level_count == 2 else 2))
    points = (features - features.mean(axis=0)) / features.std(axis=0)
    distances = np.linalg.norm(points[:, None] - points, axis=-1) + np.diag(np.full(200, np.inf))
    is_neighbour = distances <= np.sort(distances, axis=1)[:, [k - 1]] + 1e-10
    result = eh.consistency(generate_predictions(200), features, k=k)
    for name, values in {"decision": (scores.mean(axis=0) > 0.5) * 1.0, "epistemic": 2 * scores.var(axis=0)}.items():
        expected = 1 - np.abs(values - is_neighbour @ values / is_neighbour.sum(axis=1))
        assert result.rows[name].to_numpy() == pytest.approx(expected)
        assert get_row(result.groups, name, "A", label="1")["estimate"] == pytest.approx(
            expected[(group == "A") & (labels == 1)].mean()
        )
    assert set(result.sweep["k"]) == {k, *range(3, 21)}


def test_consistency_raises_on_missing_feature_value():
    with pytest.raises(eh.InputError, match=r'"x" .* row 2'):
        eh.consistency(generate_predictions(3), {"x": [1.0, None, 2.0]}, k=1)
