"""The solver's optimum, infeasibility and timeout."""

import itertools

import numpy as np
import pytest
import scipy.optimize

import evenhand as eh
from tests.helpers import generate_arrays, generate_predictions


@pytest.mark.filterwarnings("ignore::evenhand.EvenhandWarning")
@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("groups", ["AB", "ABC"])
@pytest.mark.parametrize(("constraint", "tolerance"), [("demographic_parity", 0.06), ("equalized_odds", 0.15)])
def test_deterministic_thresholds_match_exhaustive_search(constraint, tolerance, groups, seed):
    scores, y, g = generate_arrays(80, 1, seed, groups)
    p, choices = scores[0], []
    for in_group in (np.asarray(g) == name for name in groups):
        selected, truth = p[in_group] > np.append(-1, p[in_group])[:, None], y[in_group] == 1
        rates = [selected] if constraint == "demographic_parity" else [selected[:, truth], selected[:, ~truth]]
        choices.append(
            np.column_stack([selected.sum(1), (selected == truth).sum(1), *(item.mean(1) for item in rates)])
        )
    combinations = np.array(list(itertools.product(*choices)))
    is_feasible = (combinations[..., 0].sum(1) == 24) & (
        np.ptp(combinations[..., 2:], axis=1) <= tolerance + 1e-12
    ).all(1)
    model_output = eh.Predictions(p, labels=y, groups={"g": g})
    options = {"by": "g", "constraint": constraint, "tolerance": tolerance, "select": 0.3, "randomise": False}
    options["confidence"] = None
    if is_feasible.any():
        after = eh.mitigate(model_output, **options)._record.fit.after
        assert (after.selected, after.accuracy) == pytest.approx(
            (0.3, combinations[is_feasible, :, 1].sum(1).max() / 80)
        )
    else:
        with pytest.raises(eh.InputError, match="no policy can"):
            eh.mitigate(model_output, **options)


def test_solver_timeout_is_not_reported_as_infeasible(monkeypatch):
    timed_out = scipy.optimize.OptimizeResult(success=False, status=1, message="Time limit reached.")
    monkeypatch.setattr("evenhand._mitigation.linear_program.linprog", lambda **_: timed_out)
    with pytest.raises(eh.InputError, match="a policy may still exist"):
        eh.mitigate(generate_predictions(), by="g", constraint="demographic_parity", tolerance=0.05)
