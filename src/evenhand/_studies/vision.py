"""Experiments of Schweighofer et al. (2025) on faces and chest X-rays."""

import warnings
from collections import defaultdict
from functools import partial
from itertools import permutations, product
from typing import Any, Literal

import evenhand as eh
import evenhand.train as training
from evenhand import datasets
from evenhand._mitigation.mitigate import PolicyCaution
from evenhand._report.benefit_sections import build_benefit_sections
from evenhand._report.blocks import Paragraph
from evenhand._schema.benefit_summary import GAP_NAMES, MitigationSummary
from evenhand._schema.policy import ConstraintName
from evenhand._studies import networks
from evenhand._studies.deltas import build_delta_table, record_deltas
from evenhand._studies.published import PUBLISHED_CALIBRATION_ERRORS, PUBLISHED_MITIGATIONS
from evenhand._studies.study import Study, interleave_members
from evenhand._utils.exceptions import check_choice

_POSITIVE_CLASSES = {"age": "30 and over", "gender": "Male", "race": "White"}
_TRAIN_OPTIONS = {"images": "image", "split": "split", "runs": 5, "members": 10, "keep": "best-accuracy"}
_PAPER_OPTIONS = {
    "optimiser": "sgd",
    "learning_rate": 0.05,
    "weight_decay": 1e-3,
    "schedule": "linear-cosine",
    "image_size": 224,
}
_CONSTRAINTS: list[ConstraintName] = ["demographic_parity", "equal_opportunity", "average_odds"]
# The case names in results.json.
_MITIGATION_LABELS = {
    "member": "Average member",
    "ensemble": "Ensemble",
    "best_weights": "Weights best on validation",
    "fairness_weights": "Fairness-based weights",
    "at_members_gap": "Ensemble, post-processed to the members' gap",
    "at_fixed_tolerance": "Ensemble, post-processed to 0.05",
    "post_processed_member": "Members, post-processed to 0.05",
}


def _select_networks(study: Study) -> dict[str, Any]:
    """Return the `network` arguments of `train` for the study's size and ablation, by name."""
    if study.ablation is not None:
        check_choice("ablation", study.ablation, ("size", "architecture", "mixed"))
    if study.full:
        names = ["resnet50"]
        if study.ablation == "size":
            names = ["resnet18", "resnet34", *names]
        elif study.ablation:
            names = ["regnety_008", "efficientnetv2_s", *names]
        return {name: f"timm/{name}" for name in names}
    if study.ablation == "size":
        return {f"strided-{width}": partial(networks.build_strided_cnn, width) for width in (8, 16, 32)}
    if study.ablation:
        return {"cnn": "cnn", "strided-16": partial(networks.build_strided_cnn, 16), "dense": networks.build_mlp}
    return {"cnn": "cnn"}


def _select_tasks(study: Study, all_tasks: list[tuple[str, str]]) -> list[tuple[str, str]]:
    """Return the (target, sensitive attribute) pairs that `--task` names, or all of them by default."""
    tasks_by_name = {"/".join(task): task for task in all_tasks}
    for name in study.tasks:
        check_choice("task", name, tasks_by_name)
    return [tasks_by_name[name] for name in study.tasks] or all_tasks


def _run_audits(test: eh.Predictions, attribute: str, validation: eh.Predictions | None) -> list[eh.Audit]:
    """Audit all runs and, given `validation`, each run's in-sample post-processing for each constraint."""
    audits = [eh.audit(test, by=attribute)]
    if validation is not None:
        for constraint, run in product(_CONSTRAINTS, range(test.runs)):
            # These cautions are about deploying a policy. The study only measures it.
            with warnings.catch_warnings(action="ignore", category=PolicyCaution):
                policy = eh.mitigate(
                    validation, by=attribute, constraint=constraint, tolerance=0.05, for_run=run, confidence=None
                )
            audits.append(eh.audit(test, by=attribute, policy=policy, validation=validation))
    return audits


def run_faces(study: Study) -> None:
    """Train on FairFace for each target, and test on FairFace and optionally on UTKFace (a distribution shift)."""
    tasks = _select_tasks(study, list(permutations(_POSITIVE_CLASSES, 2)))
    networks_by_name = _select_networks(study)
    fairface = datasets.load_fairface(study.data_directory, binary=True)
    utkface = None if study.utkface is None else datasets.load_utkface(study.utkface, binary=True)
    size_options = _PAPER_OPTIONS | {"epochs": 100, "batch_size": 128} if study.full else {}
    audits_by_case = {}
    for target in dict.fromkeys(target for target, _ in tasks):
        group_columns = [column for column in _POSITIVE_CLASSES if column != target]
        options = {"label": target, "positive": _POSITIVE_CLASSES[target], "by": group_columns, "augment": "flip"}
        # Test predictions by dataset name, then by network name.
        predictions_by_dataset: dict[str, dict[str, eh.Predictions]] = defaultdict(dict)
        for name, network in networks_by_name.items():
            model_name = f"{target}-{name}"
            validation, predictions_by_dataset["FairFace"][name] = study.train_model(
                model_name, fairface, network=network, **options, **_TRAIN_OPTIONS, **size_options
            )
            if utkface is not None:
                factory = network if callable(network) else None
                predictions_by_dataset["UTKFace"][name] = training.predict(
                    study.output_directory / model_name, utkface, network=factory
                )
        attributes = [attribute for task_target, attribute in tasks if task_target == target]
        for dataset_name, predictions_by_network in predictions_by_dataset.items():
            if study.ablation == "mixed":
                predictions_by_network["mixed"] = interleave_members(list(predictions_by_network.values()))
            for attribute, (name, test) in product(attributes, predictions_by_network.items()):
                case = f"{dataset_name} {target} / {attribute}"
                if study.ablation:
                    audits_by_case[f"{case}, {name}"] = _run_audits(test, attribute, None)
                else:
                    audits_by_case[case] = _run_audits(test, attribute, validation)
    _report_tasks(study, audits_by_case, "accuracy")


def run_chexpert(study: Study) -> None:
    """Train a "no finding" classifier on CheXpert, and evaluate it by age, sex and race."""
    attributes = ["age", "sex", "race"]
    tasks = _select_tasks(study, [("no_finding", attribute) for attribute in attributes])
    size_options = _PAPER_OPTIONS | {"network": "timm/resnet50", "epochs": 30, "batch_size": 256} if study.full else {}
    options = {"label": "no_finding", "by": attributes, "cluster": "patient", "augment": ["flip", "rotate", "crop"]}
    dataset = datasets.load_chexpert(study.data_directory, binary=True).drop_nulls(attributes)
    validation, test = study.train_model("no_finding", dataset, **options, **_TRAIN_OPTIONS, **size_options)
    audits_by_case = {f"CheXpert no_finding / {by}": _run_audits(test, by, validation) for _, by in tasks}
    _report_tasks(study, audits_by_case, "auroc")


def _report_tasks(
    study: Study, audits_by_case: dict[str, list[eh.Audit]], performance: Literal["accuracy", "auroc"]
) -> None:
    """Record the cases' summary beside the published values, and add its sections."""
    summaries = record_deltas(study, "deltas", audits_by_case, performance)
    for case, rows in summaries.calibration.items():
        for row in rows:
            model = row["model"]
            published = PUBLISHED_CALIBRATION_ERRORS.get(case, {}).get(model)
            study.record_result("calibration", case, model.capitalize(), row["calibration_error"], published=published)
    for mitigation in summaries.mitigations:
        _record_mitigation(study, mitigation)
    size_text = "the paper's network and size" if study.full else "small networks at 32 pixels"
    study.add_section(
        "overview",
        "Comparison with the paper",
        Paragraph(f"These results are from {size_text}; the paper's are from ResNet-50 at 224."),
        build_delta_table(study, "deltas"),
        study.build_table("calibration", "Expected calibration error (ECE), over ten bins."),
        *(
            study.build_table(f"{case}: remedies", f"{case}: mitigation of each gap in turn, mean ± sd over runs.")
            for case in audits_by_case
        ),
    )
    study.sections += build_benefit_sections(summaries)


def _record_mitigation(study: Study, mitigation: MitigationSummary) -> None:
    case, gap_name = mitigation.task, GAP_NAMES[mitigation.measure]
    for row in mitigation.methods:
        if label := _MITIGATION_LABELS.get(row["method"]):
            accuracy, gap = PUBLISHED_MITIGATIONS.get((case, gap_name), {}).get(row["method"], (None, None))
            record = partial(study.record_result, f"{case}: remedies", label)
            record(
                f"Accuracy ({gap_name})",
                row["accuracy"],
                sd=row["accuracy_sd"],
                values=row["accuracy_by_run"],
                published=accuracy,
            )
            record(gap_name, row["gap"], sd=row["gap_sd"], values=row["gap_by_run"], published=gap)
