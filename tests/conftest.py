import gc
import os
from dataclasses import dataclass
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from evenhand._cli.main import main

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_collection_finish():
    """Exclude the millions of objects in imported modules from garbage collection, to speed up the tests."""
    gc.freeze()
    gc.set_threshold(200_000)


def skip_or_fail_in_ci(reason):
    (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)


@pytest.fixture(scope="session")
def data():
    """The directory of real datasets."""
    data_directory = Path(os.environ.get("EVENHAND_DATA", Path(__file__).parents[2] / "shared/data")).resolve()
    if not data_directory.is_dir():
        skip_or_fail_in_ci(f"the real data is not in {data_directory}; set EVENHAND_DATA")
    return data_directory


@dataclass
class CommandResult:
    code: int
    out: str
    err: str


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    """A function that runs the CLI in a temporary directory. String arguments are split at spaces; others are not."""
    monkeypatch.chdir(tmp_path)

    def run_command(*parts):
        arguments = []
        for part in parts:
            if isinstance(part, str):
                arguments += part.split()
            else:
                arguments += part if isinstance(part, list) else [part]
        with pytest.raises(SystemExit) as exit_info:
            main(list(map(str, arguments)))
        return CommandResult(exit_info.value.code or 0, *capsys.readouterr())

    return run_command
