"""The in-memory representation of predictions, labels and groups, and the validation of input data."""
