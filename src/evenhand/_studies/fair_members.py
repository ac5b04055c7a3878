"""Gaps from ensembling members trained with in-processing methods, which Schweighofer et al. (2025) do not test."""

from typing import Any

import numpy as np
import polars as pl

import evenhand as eh
from evenhand import datasets
from evenhand._report.blocks import Chart, Charts, Paragraph
from evenhand._report.plots import Dot, DotPlot, Scale, get_style
from evenhand._studies.deltas import build_delta_table, record_deltas
from evenhand._studies.study import Study, find_row
from evenhand._utils.exceptions import check_choice

_IN_PROCESSING_METHODS = (None, "reweigh", "balance", "group-dro", "penalty")
_GAP_MEASURES = {"SPD": "selection_rate", "TPR gap": "true_positive_rate", "FPR gap": "false_positive_rate"}
# Each task's reference group, which has the lower base rate, and its options for `train`.
_TASKS: dict[str, tuple[str, dict[str, Any]]] = {
    "income/sex": (
        "Female",
        {"label": "income", "positive": ">50K", "by": "sex", "drop": "fnlwgt", "runs": 5, "members": 10},
    ),
    "age/gender": (
        "Female",
        {
            "label": "age",
            "positive": "30 and over",
            "by": "gender",
            "images": "image",
            "augment": "flip",
            "runs": 3,
            "members": 4,
            "epochs": 6,
        },
    ),
}


def run_fair_members(study: Study) -> None:
    """Compare in-processing methods, at their default strengths, and post-processing, on Adult and FairFace."""
    for task in study.tasks or _TASKS:
        check_choice("task", task, _TASKS)
        reference, options = _TASKS[task]
        has_images = "images" in options
        subdirectory = study.data_directory / ("fairface" if has_images else "adult")
        directory = subdirectory if subdirectory.is_dir() else study.data_directory
        dataset = datasets.load_fairface(directory, binary=True) if has_images else datasets.load_adult(directory)
        _run_task(study, task, dataset, reference, options)


def _run_task(study: Study, task: str, dataset: pl.DataFrame, reference: str, options: dict[str, Any]) -> None:
    by, gap_table, delta_table = options["by"], f"{task}: gaps", f"{task}: changes"
    for method in _IN_PROCESSING_METHODS:
        case = method or "plain"
        model_name = f"{options['label']}-{case}"
        validation, test = study.train_model(model_name, dataset, split="split", remedy=method, **options)
        result = eh.audit(test, by=by, reference={by: reference})
        record_deltas(study, delta_table, {case: result})
        for model in ("members", "ensemble"):
            _record_gaps(study, gap_table, f"{case}, {model}", [result], model)
        if method is None:
            policy_audits = []
            for run in range(test.runs):
                policy = eh.mitigate(
                    validation, by=by, constraint="equalized_odds", tolerance=0.02, for_run=run, confidence=None
                )
                policy_audits.append(eh.audit(test, by=by, reference={by: reference}, policy=policy))
            _record_gaps(study, gap_table, "plain, post-processed", policy_audits, "policy")
    caption = (
        "Accuracy, and the advantaged group's rate minus the other's. Post-processing aims at equalized "
        "odds within 0.02."
    )
    study.add_section(
        task.replace("/", "-"),
        f"{task}: ensembles of members trained with in-processing",
        Paragraph("Each member is trained with the in-processing method, and the members are then averaged."),
        Charts([_plot_deltas(study, task, delta_table)]),
        study.build_table(gap_table, caption),
        build_delta_table(study, delta_table),
    )


def _record_gaps(study: Study, table: str, case: str, results: list[eh.Audit], model: str) -> None:
    """Record the accuracy and the gaps of `model`. Estimates and confidence limits are averaged over `results`."""
    rows_by_name = {"Accuracy": [find_row(result.groups, measure="accuracy", model=model, by=[]) for result in results]}
    for name, measure in _GAP_MEASURES.items():
        rows_by_name[name] = [
            find_row(result.gaps, measure=measure, model=model, form="difference") for result in results
        ]
    for name, rows in rows_by_name.items():
        estimate, low, high = (_average_field(rows, field) for field in ("estimate", "low", "high"))
        study.record_result(table, case, name, estimate, low=low, high=high, note=f"({low:.3f} to {high:.3f})")


def _average_field(rows: list[dict[str, Any]], field: str) -> float:
    return float(np.mean([row.get(field) or 0 for row in rows]))


def _plot_deltas(study: Study, task: str, table: str) -> Chart:
    dots = []
    for measure, title in (("ΔSPD", "Selection rate"), ("ΔEOD", "True positive rate")):
        dots.append(Dot(title, heading=True))
        for index, result in enumerate(study.get_results(table, measure)):
            dots.append(Dot(result["case"], get_style(index), result["estimate"], result["low"], result["high"]))
    return Chart(
        f"fair_members/{task}",
        "Change in the gap from ensembling",
        DotPlot(dots, Scale("Change in the gap, points", "points"), centre=0),
        "With 95% confidence intervals. To the right, the advantaged group gains more.",
    )
