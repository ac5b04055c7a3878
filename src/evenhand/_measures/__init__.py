"""Definitions of the measures: their per-row values, sufficient statistics and estimators."""
