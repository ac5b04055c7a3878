"""Measure the command's time and peak memory on large inputs, at the documented limits and under CPU contention.

python -m benchmarks.scale [streaming] [questions] [text] [gzip] [dask] [limits] [growth] [busy] [billion]

It requires Linux. Each benchmark writes its inputs to a temporary directory.
"""

import gzip
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
import polars as pl
lazy from distributed import Client, LocalCluster

from benchmarks.resource_usage import (
    SCORE_AND_LABEL_FLAGS,
    ResourceUsage,
    generate_table,
    measure_command,
    measure_evenhand,
)
from evenhand._utils import limits

GROUPING_FLAGS = ["--by", "race", "--by", "sex"]
AUDIT_FLAGS = [*SCORE_AND_LABEL_FLAGS, *GROUPING_FLAGS]
COMPARE_COMMAND = ["compare", "--model", "a=score_[0-4]", "--model", "b=score_[5-9]", "--label", "y", *GROUPING_FLAGS]
SEARCH_COMMAND = ["search", *SCORE_AND_LABEL_FLAGS, "--among", "race,sex,area", "--measure", "epistemic"]


class TableRow(NamedTuple):
    task: str
    usage: ResourceUsage
    remark: str = ""


def format_time_ratio(usage: ResourceUsage, baseline_name: str, baseline: ResourceUsage) -> str:
    return f"{usage.seconds / baseline.seconds:.3g} times {baseline_name} ({baseline})"


def measure_median(measure: Callable[[], ResourceUsage]) -> ResourceUsage:
    """Call `measure` three times, and return the measurement with the median duration."""
    return sorted(measure() for _ in range(3))[1]


def measure_polars_script(code: str) -> ResourceUsage:
    return measure_median(partial(measure_command, sys.executable, "-c", f"import glob, polars as pl\n{code}"))


def write_shards(directory: Path, shard_count: int) -> None:
    """Write Parquet files of one million rows each."""
    for shard in range(shard_count):
        generate_table(1_000_000, seed=shard).drop("area").write_parquet(directory / f"{shard}.parquet")


@contextmanager
def run_in_background(*command: object) -> Iterator[None]:
    """Run `command` for the duration of the context, and then terminate it."""
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            yield
        finally:
            process.terminate()


def benchmark_streaming(directory: Path) -> Iterator[TableRow]:
    write_shards(directory, 30)
    read_usage = measure_polars_script(f"for path in glob.glob('{directory}/*'): pl.read_parquet(path)")
    gate_flags = ["--check", "four-fifths", "--checks-only"]
    flags_by_task = {"Stream 30,000,000 rows of Parquet": [], f"The same with `{' '.join(gate_flags)}`": gate_flags}
    for task, flags in flags_by_task.items():
        usage = measure_median(partial(measure_evenhand, "audit", directory, *AUDIT_FLAGS, *flags))
        yield TableRow(task, usage, format_time_ratio(usage, "the read alone", read_usage))


def benchmark_streamed_analyses(directory: Path) -> Iterator[TableRow]:
    for shard in range(30):
        table = generate_table(1_000_000, seed=shard).with_columns(month=shard * 12 // 30)
        table.write_parquet(directory / f"{shard}.parquet")
    for subcommand, *flags in (COMPARE_COMMAND, ["monitor", *AUDIT_FLAGS, "--over", "month"], SEARCH_COMMAND):
        yield TableRow(f"`{subcommand}`, streaming 30,000,000 rows", measure_evenhand(subcommand, directory, *flags))


def benchmark_text(directory: Path) -> Iterator[TableRow]:
    """Audit one table as CSV, which is read into memory, and as JSON Lines, which is large enough to be streamed."""
    table = generate_table(700_000)
    table.write_csv(directory / "plain.csv")
    table.write_csv(directory / "quoted.csv", quote_style="non_numeric")
    table.write_ndjson(directory / "records.jsonl")
    for description, name, reader in (
        ("A CSV", "plain.csv", "read_csv"),
        ("A quoted CSV", "quoted.csv", "read_csv"),
        ("JSON Lines", "records.jsonl", "read_ndjson"),
    ):
        usage = measure_median(partial(measure_evenhand, "audit", directory / name, *AUDIT_FLAGS))
        read_usage = measure_polars_script(f"pl.{reader}('{directory / name}')")
        yield TableRow(f"{description} of 700,000 rows", usage, format_time_ratio(usage, "the read alone", read_usage))


def benchmark_gzip(directory: Path) -> Iterator[TableRow]:
    path = directory / "compressed.csv.gz"
    with gzip.open(path, "wb", compresslevel=1) as file:
        file.write(generate_table(2_500_000).write_csv().encode())
    usage = measure_evenhand("audit", path, *AUDIT_FLAGS, memory_limit_gb=2)
    yield TableRow("A gzipped CSV of 300 MB uncompressed", usage, "With a memory limit of 2 GB")


def benchmark_billion_rows(directory: Path) -> Iterator[TableRow]:
    write_shards(directory, 1)
    for shard in range(1, 1000):
        (directory / f"{shard}.parquet").hardlink_to(directory / "0.parquet")
    usage = measure_evenhand("audit", directory, *AUDIT_FLAGS)
    yield TableRow("Stream 1,000,000,000 rows", usage, "Hard links to one shard")


def benchmark_dask(directory: Path) -> Iterator[TableRow]:
    write_shards(directory, 30)
    worker_command = [sys.executable, "-m", "distributed.cli.dask_worker", "--nthreads", 1, "--no-nanny"]
    usages = []
    with LocalCluster(n_workers=0, host="127.0.0.1", dashboard_address=None) as cluster, ExitStack() as stack:
        address = cluster.scheduler_address
        client = stack.enter_context(Client(cluster))
        measure_audit = partial(measure_evenhand, "audit", directory, *AUDIT_FLAGS, "--scheduler", address)
        for core in (0, 1):
            pinned_command = ["taskset", "--cpu-list", core, *worker_command, "--no-dashboard", address]
            stack.enter_context(run_in_background(*pinned_command))
            client.wait_for_workers(core + 1)
            usages.append(measure_median(measure_audit))
    one_worker, two_workers = usages
    remark = format_time_ratio(two_workers, "one", one_worker)
    yield TableRow("30,000,000 rows on two Dask workers, each pinned to a core", two_workers, remark)


def benchmark_limits(directory: Path) -> Iterator[TableRow]:
    """Audit inputs at each documented limit and just above it. A shape is the numbers of rows, members and groups."""
    path = directory / "table.parquet"

    def measure_audit(shape: tuple[int, int, int], *flags: str, expected_exit_code: int = 0) -> ResourceUsage:
        generate_table(*shape).write_parquet(path)
        arguments = ["audit", path, *SCORE_AND_LABEL_FLAGS, "--by", "area", *flags]
        limit_gb = limits.MAX_PROCESS_BYTES / 1e9
        return measure_evenhand(*arguments, memory_limit_gb=limit_gb, expected_exit_code=expected_exit_code)

    for name, accepted_shape, rejected_shape in (
        ("250 groups and 460 members", (10_000, 460, 250), (10_000, 560, 250)),
        ("250 groups", (100_000, 10, 250), (100_000, 10, 251)),
        ("5,000 members", (2_000, 5_000, 8), (2_000, 5_001, 8)),
    ):
        usage = measure_audit(accepted_shape)
        rejection_seconds = measure_audit(rejected_shape, expected_exit_code=2).seconds
        yield TableRow(f"At the limit: {name}", usage, f"Above it, rejected in {rejection_seconds:.1f} s")
    for shape in ((120_000, 100, 100), (20_000, 120, 250), (3_000_000, 10, 8)):
        streamed, in_memory = measure_audit(shape, "--stream"), measure_audit(shape, "--no-stream")
        row_count, member_count, group_count = shape
        task = f"Stream {row_count:,} rows, {member_count} members, {group_count} groups"
        yield TableRow(task, streamed, f"In memory: {in_memory}")


def benchmark_growth(directory: Path) -> Iterator[TableRow]:
    """Run each subcommand in memory on 200,000 rows and on ten times as many."""
    path = directory / "table.parquet"
    mitigate = ["mitigate", *SCORE_AND_LABEL_FLAGS, "--by", "sex", "--out", directory / "policy.json", "--constraint"]
    commands = {
        "audit": ["audit", *AUDIT_FLAGS],
        "audit --refer --within": ["audit", *SCORE_AND_LABEL_FLAGS, "--by", "sex", "--refer", 0.2, "--within", "race"],
        "audit, regression": ["audit", *AUDIT_FLAGS, "--scale", "value"],
        "compare": COMPARE_COMMAND,
        "monitor": ["monitor", *AUDIT_FLAGS, "--over", "week"],
        "search": SEARCH_COMMAND,
        "mitigate --confidence": [*mitigate, "equalized_odds", "--tolerance", 0.05, "--confidence", 0.95],
        "mitigate --blind": [*mitigate, "demographic_parity", "--tolerance", 0.2, "--blind", "--confidence", "none"],
        "mitigate, equal coverage": [*mitigate, "equal_coverage"],
    }

    def measure_commands(row_count: int) -> list[ResourceUsage]:
        generate_table(row_count).with_columns(week=pl.int_range(row_count) * 52 // row_count).write_parquet(path)
        return [measure_evenhand(subcommand, path, *flags, "--no-stream") for subcommand, *flags in commands.values()]

    for name, small, large in zip(commands, measure_commands(200_000), measure_commands(2_000_000), strict=True):
        yield TableRow(f"`{name}`, 2,000,000 rows", large, f"A tenth of the rows: {small}")


def benchmark_cpu_contention(directory: Path) -> Iterator[TableRow]:
    rng = np.random.default_rng(0)
    table = pl.DataFrame(rng.normal(size=(32_000, 100))).with_columns(y=pl.nth(0) + rng.normal(size=32_000) > 0)
    path = directory / "table.parquet"
    table.write_parquet(path)

    def measure_training(output_prefix: str) -> ResourceUsage:
        usages = [
            measure_evenhand(
                "train", path, "--label", "y", "--method", method, "--out", directory / (output_prefix + method)
            )
            for method in ("ensemble", "bayes-by-backprop", "dropout")
        ]
        return ResourceUsage(sum(usage.seconds for usage in usages), max(usage.gigabytes for usage in usages))

    idle_usage = measure_training("idle")
    with ExitStack() as stack:
        for _ in range(3 * len(os.sched_getaffinity(0))):
            stack.enter_context(run_in_background(sys.executable, "-c", "while True: pass"))
        busy_usage = measure_training("busy")
    remark = format_time_ratio(busy_usage, "an idle machine", idle_usage)
    yield TableRow("Train by all three methods, with three busy processes per core", busy_usage, remark)


BENCHMARKS = {
    "streaming": benchmark_streaming,
    "questions": benchmark_streamed_analyses,
    "text": benchmark_text,
    "gzip": benchmark_gzip,
    "dask": benchmark_dask,
    "limits": benchmark_limits,
    "growth": benchmark_growth,
    "busy": benchmark_cpu_contention,
    "billion": benchmark_billion_rows,
}


def main(names: list[str]) -> None:
    print(f"{os.cpu_count()} cores\n\n| Task | Time and peak memory | |\n|---|---|---|")
    for name in names or BENCHMARKS:
        with TemporaryDirectory() as directory:
            for task, usage, remark in BENCHMARKS[name](Path(directory)):
                print(f"| {task} | {usage} | {remark} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
