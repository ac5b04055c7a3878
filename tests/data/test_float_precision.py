"""Regression inputs in the single and half precision that neural networks return."""

import numpy as np
import pytest

import evenhand as eh

pytestmark = pytest.mark.parametrize("dtype", [np.float16, np.float32])


def make_predictions(option, dtype, last_value):
    means, values = np.zeros(2, dtype=dtype), np.array([1, last_value], dtype=dtype)
    uncertainty = (-values, values) if option == "bounds" else values
    return eh.Predictions(means, scale="value", **{option: uncertainty})


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("option", ["variances", "sds", "bounds"])
def test_uncertainty_is_validated_without_overflow(option, dtype):
    assert len(make_predictions(option, dtype, 2)) == 2
    with pytest.raises(eh.InputError):
        make_predictions(option, dtype, np.inf)
