"""The typed schemas of options, checks, policies and stored results."""
