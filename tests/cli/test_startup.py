"""The command imports no numerical library until it needs one."""

import subprocess
import sys


def test_help_imports_no_numerical_library():
    command = [sys.executable, "-X", "importtime", "-m", "evenhand", "--help"]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    module_names = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert "typer" in module_names
    assert not module_names & {"numpy", "polars", "scipy", "pydantic"}
