"""Time the analyses that follow counting: a small audit, many groups, many periods, `compare` and `search`.

python -m benchmarks.analysis_speed [small] [intersections] [monitor] [compare] [search]
"""

import sys
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

import evenhand as eh
from benchmarks.common import generate_scores, generate_subgroup_errors, time_function
from benchmarks.speed import GROUPINGS, time_metric_frames

# An audit builds each descriptive table on first use, so the time depends on which are read.
SCOPES = {
    "its tests": (),
    "its tests and each group's intervals": ("groups",),
    "every table and curve": ("groups", "gaps", "benefits", "impact", "cutoffs", "curves", "population"),
}


def audit_arrays(scores: np.ndarray, labels: np.ndarray, groups: dict, by: list, tables: Sequence[str]) -> int:
    """Return the number of rows in `tables`, which builds them."""
    result = eh.audit(eh.Predictions(scores, labels=labels, groups=groups), by=by)
    return sum(len(result._document[name]) for name in tables)


def benchmark_small_audit() -> Iterator[str]:
    """Alternate the two libraries, and discard each one's first call."""
    for scope, tables in SCOPES.items():
        run_audit = partial(audit_arrays, *generate_scores(1_000), GROUPINGS, tables)
        durations = [(time_function(run_audit, 1)[0], time_metric_frames(1_000)[0]) for _ in range(12)]
        seconds, peer_seconds = np.median(durations[1:], axis=0)
        yield (
            f"A warm audit of 1,000 rows, {scope} | {seconds * 1e3:.0f} ms | fairlearn's MetricFrame, four rates, "
            f"no intervals: {peer_seconds * 1e3:.0f} ms | {seconds / peer_seconds:.2f}"
        )


def benchmark_intersections() -> Iterator[str]:
    scores, labels, _ = generate_scores(100_000)
    rng = np.random.default_rng(1)
    groups = {name: rng.integers(count, size=len(labels)).astype(str) for name, count in (("a", 50), ("b", 20))}
    for scope, tables in SCOPES.items():
        marginal_seconds, seconds = (
            time_function(partial(audit_arrays, scores, labels, groups, by, tables))[0]
            for by in (["a", "b"], [("a", "b")])
        )
        yield (
            f"1,000 intersections on 100,000 rows, {scope} | {seconds:.2f} s | their 70 marginal groups: "
            f"{marginal_seconds:.2f} s | {seconds / marginal_seconds:.1f}"
        )


def benchmark_monitor() -> Iterator[str]:
    scores, labels, groups = generate_scores(120_000)
    for period_count in (120, 1_200):
        periods = np.random.default_rng(1).integers(period_count, size=len(labels))
        predictions = eh.Predictions(scores, labels=labels, groups=groups | {"period": periods})
        seconds, _ = time_function(partial(eh.monitor, predictions, over="period", by=["race", "sex"]), 1)
        yield f"`monitor`, 120,000 rows in {period_count:,} periods | {seconds:.1f} s | |"


def benchmark_compare() -> Iterator[str]:
    scores, labels, groups = generate_scores(100_000)
    models = {
        name: eh.Predictions(members, labels=labels, groups=groups)
        for name, members in (("old", scores[:5]), ("new", scores[5:]))
    }
    seconds, _ = time_function(partial(eh.compare, models, by=GROUPINGS))
    yield f"`compare`, two models on 100,000 rows | {seconds:.2f} s | |"


def benchmark_search() -> Iterator[str]:
    columns, labels, decisions = generate_subgroup_errors(100_000)
    predictions = eh.Predictions(decisions=decisions, labels=labels, groups=columns)
    seconds, _ = time_function(partial(eh.search, predictions, among=list(columns), measure="accuracy"))
    yield f"`search`, 100,000 rows of 12 columns | {seconds:.2f} s | |"


BENCHMARKS = {
    "small": benchmark_small_audit,
    "intersections": benchmark_intersections,
    "monitor": benchmark_monitor,
    "compare": benchmark_compare,
    "search": benchmark_search,
}


def main(names: list[str]) -> None:
    print("| Task | evenhand | Baseline | Time relative to the baseline |\n|---|---|---|---|")
    for name in names or BENCHMARKS:
        for row in BENCHMARKS[name]():
            print(f"| {row} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
