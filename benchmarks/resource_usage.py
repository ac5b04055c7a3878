"""Measurement of a subprocess's wall time and peak memory, on Linux, and the input table for such measurements."""

import subprocess
import sys
import time
from typing import NamedTuple

import numpy as np
import polars as pl

from benchmarks.common import generate_scores

SCORE_AND_LABEL_FLAGS = ["--scores", "score_*", "--label", "y"]
# A child inherits its parent's peak resident set size, so a small intermediate process starts and measures it.
_MEASUREMENT_SCRIPT = """
import resource, subprocess, sys
if limit := int(float(sys.argv[1]) * 1e9):
    resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
exit_code = subprocess.run(sys.argv[2:], stdout=subprocess.DEVNULL).returncode
print(exit_code, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


class ResourceUsage(NamedTuple):
    """A process's wall time and peak resident set size."""

    seconds: float
    gigabytes: float

    def __str__(self) -> str:
        return f"{self.seconds:,.1f} s, {self.gigabytes:.2f} GB"


def measure_command(*command: object, memory_limit_gb: float = 0, expected_exit_code: int = 0) -> ResourceUsage:
    """Run `command` and measure it. `memory_limit_gb` sets RLIMIT_DATA; 0 means no limit."""
    start = time.perf_counter()
    output = subprocess.check_output(
        [sys.executable, "-c", _MEASUREMENT_SCRIPT, *map(str, (memory_limit_gb, *command))]
    )
    exit_code, peak_kibibytes = map(int, output.split())
    assert exit_code == expected_exit_code, (command, exit_code)
    return ResourceUsage(time.perf_counter() - start, peak_kibibytes * 1024 / 1e9)


def measure_evenhand(*arguments: object, memory_limit_gb: float = 0, expected_exit_code: int = 0) -> ResourceUsage:
    command = [sys.executable, "-m", "evenhand", *arguments]
    return measure_command(*command, memory_limit_gb=memory_limit_gb, expected_exit_code=expected_exit_code)


def generate_table(row_count: int, member_count: int = 10, area_count: int = 8, seed: int = 0) -> pl.DataFrame:
    """Generate the columns `score_*`, `race`, `sex`, `y` and `area`, which has `area_count` distinct values."""
    scores, labels, groups = generate_scores(row_count, member_count, seed)
    score_columns = {f"score_{member}": values.astype(np.float32) for member, values in enumerate(scores)}
    area = pl.int_range(row_count).mod(area_count).cast(pl.String)
    return pl.DataFrame(score_columns | groups).with_columns(y=labels, area=area)
