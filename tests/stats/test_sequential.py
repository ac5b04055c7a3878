"""The sequential alarm, against a hand calculation."""

import numpy as np
import pytest

from evenhand._stats.sequential import compute_normal_log_e_values, detect_alarms


@pytest.mark.parametrize(("inverse_alpha", "expected"), [(12.2, [True, True]), (12.4, [False, False])])
def test_alarm_is_raised_when_e_process_reaches_inverse_alpha(inverse_alpha, expected):
    """With horizon=2 and z=3, the mean of exp(λz − λ²/2) / 2 is 11.79. The second period's prior weight adds 0.5."""
    log_e_values = compute_normal_log_e_values(np.array([3.0, -9]))
    assert detect_alarms(log_e_values, horizon=2, alpha=1 / inverse_alpha).tolist() == expected
