"""From a source to estimates, disparity tests, diagnostics and gates. It produces codes and numbers, never prose."""
