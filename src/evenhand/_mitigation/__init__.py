"""Post-processing: fitting, storing and applying policies that meet a fairness constraint."""
