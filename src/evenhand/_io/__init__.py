"""Reads tables and arrays, from files or from memory, as `Predictions`."""
