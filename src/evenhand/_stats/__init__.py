"""Confidence intervals and hypothesis tests on NumPy arrays, independent of any fairness measure."""
