"""One result of each kind with a known truth, and helpers that read their reports."""

from functools import cache

import numpy as np
from scipy.special import expit

import evenhand as eh
from evenhand._report.blocks import Collapsible, Table
from evenhand._studies.demo import run_demo_audit

ROW_COUNT = 4000
UNSAFE_NAMES = ["<script>console.error(1)</script>", "=1+1", '"><img src="x.png">', "$x^{$ 日本語\x07"]
_RNG = np.random.default_rng(0)
GROUP = np.repeat(["A", "B", "C"], [2000, 1600, 400])
LABELS = (_RNG.random(ROW_COUNT) < 0.4).astype(int)
LOGITS = 1.6 * (LABELS - 0.5) + _RNG.normal(size=ROW_COUNT)
NOISE = _RNG.normal(size=(5, ROW_COUNT))
IS_B = GROUP == "B"


def build_predictions(logits, groups=GROUP, **options):
    columns = {"g": groups, "k": np.arange(ROW_COUNT) % 2}
    return eh.Predictions(expit(logits), **{"labels": LABELS, "groups": columns} | options)


def build_decisions(**counts):
    """Each keyword is a group, with its number of positive decisions and its number of rows."""
    decisions = np.concatenate([np.arange(row_count) < selected for selected, row_count in counts.values()])
    groups = np.repeat(list(counts), [row_count for _, row_count in counts.values()])
    return eh.Predictions(decisions=decisions.astype(int), groups={"g": groups})


def monitor_incident():
    """B's selection rate falls from 50% to 20% in periods 3 and 4 of 8."""
    period, index = np.repeat(np.arange(1, 9), 4000), np.arange(32_000)
    group = np.where(index % 4000 < 2000, "A", "B")
    decisions = index % 10 < np.where((group == "B") & np.isin(period, [3, 4]), 2, 5)
    predictions = eh.Predictions(decisions=decisions, groups={"g": group, "period": period})
    return eh.monitor(predictions, by="g", over="period", checks="selection_rate:difference=0.05")


def audit_pairs():
    """Of 1,000 pairs, 4 flip and the rest move further without flipping. The labels are unrelated to the scores."""
    flips = np.arange(1000) < 4
    scores = np.r_[np.where(flips, 0.7, 0.9), np.where(flips, 0.4, 0.85)] + np.tile(NOISE[0, :1000], 2) / 100
    ids, groups = [f"CASE{index}" for index in range(1000)] * 2, {"sex": np.repeat(["M", "F"], 1000)}
    predictions = eh.Predictions(scores, labels=np.tile(LABELS[:1000], 2), groups=groups, pairs=ids)
    return eh.audit(predictions, reference={"sex": "M"})


def audit_labels():
    """B's members disagree more, for both labels."""
    logits = np.stack([LOGITS, -LOGITS], axis=1) + (NOISE * np.where(IS_B, 0.8, 0.3))[..., None]
    labels = {"first": LABELS, "second": 1 - LABELS}
    return eh.audit(build_predictions(logits, labels=labels, dims=("member", "row", "output")), by="g")


BUILDERS = {
    "audit": lambda: eh.audit(build_predictions(LOGITS - 0.8 * IS_B), by="g", favourable=1),
    "ensemble": lambda: eh.audit(build_predictions(LOGITS - IS_B + NOISE / 3), by="g", within="k", refer=0.1),
    "mitigation": run_demo_audit,
    "comparison": lambda: eh.compare(
        {"old": build_predictions(LOGITS - 1.2 * IS_B), "new": build_predictions(LOGITS - 0.6 * IS_B)},
        by="g",
        favourable=1,
    ),
    "monitoring": monitor_incident,
    "search": lambda: eh.search(build_predictions(LOGITS - 3 * IS_B), among=["g", "k"], measure="true_positive_rate"),
    "pairs": audit_pairs,
    "labels": audit_labels,
    "regression": lambda: eh.audit(
        eh.Predictions(LOGITS + NOISE[0] * (1 + IS_B), labels=LOGITS, scale="value", groups={"g": GROUP})
    ),
    "unsafe names": lambda: eh.audit(
        build_predictions(LOGITS, np.resize([*UNSAFE_NAMES, "Averylongname" * 6], ROW_COUNT)), by="g"
    ),
}


@cache
def get_result(name):
    return BUILDERS[name]()


def get_report(result):
    return result._render(lambda report: report)


def list_tables(report):
    blocks = [*report.test_tables, *report.value_tables]
    blocks += [block for section in report.build_sections() for block in section.blocks]
    blocks += [block for parent in blocks if isinstance(parent, Collapsible) for block in parent.blocks]
    return [block for block in blocks if isinstance(block, Table)]


def read_table(result, caption):
    """Return the rows of the table whose caption starts with `caption`, as dicts of text."""
    table = next(table for table in list_tables(get_report(result)) if table.caption.startswith(caption))
    return [dict(zip(table.header, map(str, row), strict=True)) for row in table.rows]
