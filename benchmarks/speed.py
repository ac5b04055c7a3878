"""Compare evenhand's speed with peer libraries on the same data, after checking that the results agree.

python -m benchmarks.speed [fairlearn] [virny] [error-parity] [consistency] [page] [search] [stacking] [help]
    [release] [files]

`files` runs the benchmarks of `benchmarks.scale` that compare an audit with a bare read, or two workers with one.

Libraries are imported inside the functions, so that their import time is not measured.
"""

import compileall
import json
import os
import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple
from unittest import mock

import numpy as np
import polars as pl

import evenhand as eh
from benchmarks.common import generate_scores, generate_subgroup_errors, time_function
from benchmarks.resource_usage import SCORE_AND_LABEL_FLAGS, generate_table, measure_command, measure_evenhand
lazy from benchmarks.scale import BENCHMARKS as SCALE_BENCHMARKS

GROUPINGS = ["race", "sex", ("race", "sex")]
# The commit of version 0.2.
BASELINE_COMMIT = "2b1017e"
PEER_REQUIREMENTS = {
    "error-parity": "error-parity==0.3.12",
    "virny": "virny==0.6.0",
    "sliceline": "sliceline==0.3.0",
    "divexplorer": "DivExplorer==0.2.6",
}


class TableRow(NamedTuple):
    task: str
    measurement: str
    baseline: str = ""
    speedup: str = ""


def format_comparison(task: str, seconds: float, baseline_name: str, baseline_seconds: float) -> TableRow:
    baseline_decimals = 2 if baseline_seconds < 10 else 0
    speedup = baseline_seconds / seconds
    speedup_decimals = 1 if speedup < 10 else 0
    baseline = f"{baseline_name}: {baseline_seconds:,.{baseline_decimals}f} s"
    return TableRow(task, f"{seconds:.2f} s", baseline, f"{speedup:,.{speedup_decimals}f}×")


def time_audit(row_count: int) -> tuple[float, eh.Audit]:
    """Time an audit from raw arrays, with groups as strings, to a written JSON file."""
    scores, labels, groups = generate_scores(row_count)
    with TemporaryDirectory() as directory:

        def run_audit() -> eh.Audit:
            result = eh.audit(eh.Predictions(scores, labels=labels, groups=groups), by=GROUPINGS)
            result.write_json(Path(directory, "audit.json"))
            return result

        return time_function(run_audit)


def time_metric_frames(row_count: int, bootstrap_count: int | None = None) -> tuple[float, list]:
    """Time fairlearn's MetricFrame on every grouping, and return the duration and the `by_group` frames."""
    import fairlearn.metrics
    import pandas as pd
    from sklearn.metrics import accuracy_score

    scores, labels, groups = generate_scores(row_count)
    rate_names = ("selection_rate", "true_positive_rate", "false_positive_rate")
    metrics = {name: getattr(fairlearn.metrics, name) for name in rate_names} | {"accuracy": accuracy_score}
    options = {"metrics": metrics, "y_true": labels}
    if bootstrap_count:
        options |= {"n_boot": bootstrap_count, "ci_quantiles": [0.025, 0.975], "random_state": 0}

    def compute_frames() -> list:
        table = pd.DataFrame(groups)
        decisions = (scores.mean(axis=0) > 0.5) * 1
        frames = []
        for grouping in GROUPINGS:
            features = table[np.atleast_1d(grouping)]
            frames.append(
                fairlearn.metrics.MetricFrame(y_pred=decisions, sensitive_features=features, **options).by_group
            )
        return frames

    return time_function(compute_frames, 1)


def benchmark_fairlearn() -> Iterator[TableRow]:
    for row_count, bootstrap_count in ((1_000_000, None), (100_000, 10)):
        seconds, result = time_audit(row_count)
        peer_seconds, frames = time_metric_frames(row_count, bootstrap_count)
        rows = result.groups.filter(model="ensemble").to_dicts()
        estimates = {(row["measure"], *row["group"]): row["estimate"] for row in rows}
        for frame in frames:
            for (*group, measure), peer_estimate in frame.stack().items():
                assert np.isclose(estimates[measure, *group], peer_estimate)

        peer_name = "fairlearn's MetricFrame, four rates, no intervals"
        if bootstrap_count:
            seconds_without_bootstrap, _ = time_metric_frames(row_count)
            bootstrap_seconds = peer_seconds - seconds_without_bootstrap
            peer_seconds = seconds_without_bootstrap + bootstrap_seconds * 1000 / bootstrap_count
            peer_name = f"the same with n_boot=1000, scaled up from {bootstrap_count} resamples"
        yield format_comparison(f"Whole audit, {row_count:,} rows", seconds, peer_name, peer_seconds)


def ensure_peer_environment(peer: str) -> Path:
    """Create the virtual environment of `peer` if it does not exist, and return its Python executable."""
    environment = Path(f".venv-{peer}")
    marker = environment / "installed"
    if not marker.exists():
        subprocess.run([sys.executable, "-m", "venv", environment], check=True)
        subprocess.run(
            [environment / "bin/pip", "install", "--quiet", PEER_REQUIREMENTS[peer], "pandas", "setuptools<80"],
            check=True,
            stdout=sys.stderr,
        )
        marker.touch()
    return environment / "bin/python"


def run_peer(peer: str, row_count: int) -> list[float]:
    """Run the workload of `peer` in its own environment, and return its duration in seconds and its accuracy."""
    command = [ensure_peer_environment(peer), "-m", "benchmarks.peers", peer, str(row_count)]
    return json.loads(subprocess.check_output(command).splitlines()[-1])


def benchmark_virny() -> Iterator[TableRow]:
    seconds, result = time_audit(100_000)
    peer_seconds, peer_accuracy = run_peer("virny", 100_000)
    assert np.isclose(result.groups.filter(measure="accuracy", model="ensemble")["estimate"][0], peer_accuracy)
    yield format_comparison("Whole audit, 100,000 rows", seconds, "virny's count_prediction_metrics", peer_seconds)


def benchmark_error_parity() -> Iterator[TableRow]:
    scores, labels, groups = generate_scores(1_000_000)
    predictions = eh.Predictions(scores, labels=labels, groups=groups)
    options = {"by": ("race", "sex"), "constraint": "equalized_odds", "tolerance": 0.05, "confidence": None}
    seconds, policy = time_function(lambda: eh.mitigate(predictions, **options))
    peer_seconds, peer_accuracy = run_peer("error-parity", 1_000_000)
    accuracy = 1 - np.abs(policy.chances(predictions) - labels).mean()
    # error-parity subsamples each ROC curve to 1,000 points, so its optimum is slightly lower.
    assert 0 <= accuracy - peer_accuracy < 1e-4
    yield format_comparison("Fit equalized odds, 1,000,000 rows, 8 groups", seconds, "error-parity", peer_seconds)


def benchmark_consistency() -> Iterator[TableRow]:
    """Compare all of `consistency` with scikit-learn's search alone, for the 20 neighbours that the sweep needs."""
    from sklearn.neighbors import NearestNeighbors

    row_count, neighbour_count = 50_000, 20
    scores, labels, groups = generate_scores(row_count)
    predictions = eh.Predictions(scores, labels=labels, groups=groups)
    decisions = scores.mean(axis=0) > 0.5
    for feature_count in (2, 10, 50):
        features = np.random.default_rng(0).normal(size=(row_count, feature_count))
        features /= features.std(axis=0)
        searches = [
            NearestNeighbors(n_neighbors=neighbour_count, algorithm=algorithm, n_jobs=-1).fit(features)
            for algorithm in ("brute", "kd_tree", "ball_tree")
        ]
        # The slower algorithms take minutes, so the fastest is chosen on a sample of the queries.
        fastest = min(searches, key=lambda search: time_function(partial(search.kneighbors, features[:500]))[0])
        peer_seconds, (_, neighbours) = time_function(lambda s=fastest, x=features: s.fit(x).kneighbors())
        seconds, result = time_function(partial(eh.consistency, predictions, features, k=neighbour_count))
        assert np.allclose(result.rows["decision"], 1 - np.abs(decisions - decisions[neighbours].mean(axis=1)))
        task = f"`consistency`, {row_count:,} rows of {feature_count} features"
        yield format_comparison(task, seconds, f"scikit-learn's {fastest.algorithm} search", peer_seconds)


def benchmark_files() -> Iterator[TableRow]:
    for name in ("streaming", "text", "dask"):
        with TemporaryDirectory() as directory:
            for task, usage, remark in SCALE_BENCHMARKS[name](Path(directory)):
                yield TableRow(task, str(usage), remark)


def benchmark_html_report() -> Iterator[TableRow]:
    def measure_median_seconds(*arguments: object) -> float:
        return np.median([measure_evenhand(*arguments).seconds for _ in range(3)])

    with TemporaryDirectory() as directory:
        path = Path(directory, "table.parquet")
        groups = {f"g{i}": np.random.default_rng(i).integers(2 + i % 4, size=20_000).astype(str) for i in range(10)}
        generate_table(20_000).with_columns(**groups).write_parquet(path)
        for grouping_count in (2, 10):
            arguments = ["audit", path, *SCORE_AND_LABEL_FLAGS, *(f"--by=g{i}" for i in range(grouping_count))]
            html_seconds = measure_median_seconds(*arguments, "--html", Path(directory, "page.html"))
            baseline_seconds = measure_median_seconds(*arguments)
            yield TableRow(
                f"The command with `--html`, {grouping_count} groupings",
                f"{html_seconds:.2f} s",
                f"without it: {baseline_seconds:.2f} s",
                f"{baseline_seconds / html_seconds:.2f}×",
            )


def benchmark_search() -> Iterator[TableRow]:
    """Time entire processes, each of which reads the same CSV file and must find the subgroup with injected errors."""
    with TemporaryDirectory() as directory:
        table_path, result_path = Path(directory, "table.csv"), Path(directory, "result.json")
        columns, labels, decisions = generate_subgroup_errors(1_000_000)
        pl.DataFrame(columns | {"y": labels, "d": decisions}).write_csv(table_path)
        flags = ["--decisions", "d", "--label", "y", "--among", ",".join(columns), "--measure", "accuracy"]
        usage = measure_evenhand("search", table_path, *flags, "--json", result_path)
        assert eh.read_audit(result_path).table("subgroups")["conditions"][0] == "c0 = 1, c1 = 2"
        for peer in ("sliceline", "divexplorer"):
            peer_usage = measure_command(ensure_peer_environment(peer), "-m", "benchmarks.peers", peer, table_path)
            row = format_comparison("Search 1,000,000 rows of 12 columns", usage.seconds, peer, peer_usage.seconds)
            yield TableRow(row.task, str(usage), f"{row.baseline}, {peer_usage.gigabytes:.2f} GB", row.speedup)


def benchmark_stacked_training() -> Iterator[TableRow]:
    from evenhand.train import train

    rng = np.random.default_rng(0)
    table = pl.DataFrame(rng.normal(size=(10_000, 20))).with_columns(y=pl.nth(0) + pl.nth(1) > 0)

    def train_and_score() -> np.ndarray:
        with TemporaryDirectory() as directory:
            return train(table, label="y", out=directory, hidden=32, epochs=20).test.scores

    stacked_seconds, stacked_scores = time_function(train_and_score)
    with mock.patch("evenhand.train._jobs.MAX_STACKED_WEIGHTS", 0):
        sequential_seconds, sequential_scores = time_function(train_and_score)
    assert np.abs(stacked_scores - sequential_scores).mean() < 1e-3
    yield format_comparison("Train ten MLPs of 20-32-2, stacked", stacked_seconds, "one at a time", sequential_seconds)


def benchmark_against_release() -> Iterator[TableRow]:
    """Time this version and `BASELINE_COMMIT` in alternating processes, from bytecode as in an installed package."""
    large_audit = [sys.executable, "-c", "from benchmarks.speed import time_audit; print(time_audit(1_000_000)[0])"]
    large_seconds, small_seconds = [], []
    with TemporaryDirectory() as directory:
        archive = subprocess.check_output(["git", "archive", BASELINE_COMMIT, "src"])
        subprocess.run(["tar", "-x", "-C", directory], input=archive, check=True)
        path = Path(directory, "small.csv")
        generate_table(2_000).write_csv(path)
        source_directories = ["src", f"{directory}/src"]
        for source_directory in source_directories:
            compileall.compile_dir(source_directory, quiet=1)
        for source_directory in source_directories * 5:
            with mock.patch.dict(os.environ, PYTHONPATH=source_directory):
                large_seconds.append(float(subprocess.check_output(large_audit)))
                usage = measure_evenhand("audit", path, *SCORE_AND_LABEL_FLAGS, "--by", "race", "--by", "sex")
                small_seconds.append(usage.seconds)
    seconds_by_task = {
        "Whole audit, 1,000,000 rows": large_seconds,
        "The command on a CSV of 2,000 rows": small_seconds,
    }
    for task, seconds in seconds_by_task.items():
        yield format_comparison(task, np.median(seconds[::2]), "version 0.2", np.median(seconds[1::2]))


def benchmark_help() -> Iterator[TableRow]:
    seconds, _ = time_function(lambda: subprocess.check_output([sys.executable, "-m", "evenhand", "--help"]), 5)
    yield TableRow("`evenhand --help`", f"{seconds:.2f} s")


BENCHMARKS = {
    "fairlearn": benchmark_fairlearn,
    "virny": benchmark_virny,
    "error-parity": benchmark_error_parity,
    "consistency": benchmark_consistency,
    "page": benchmark_html_report,
    "search": benchmark_search,
    "stacking": benchmark_stacked_training,
    "help": benchmark_help,
    "release": benchmark_against_release,
    "files": benchmark_files,
}


def main(names: list[str]) -> None:
    print(f"{os.cpu_count()} cores\n\n| Task | evenhand | Baseline | Speedup |\n|---|---|---|---|")
    for name in names or BENCHMARKS:
        for row in BENCHMARKS[name]():
            print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
