"""The registry of studies, and the function that runs one. Importing this module does not import torch."""

from collections.abc import Callable
from typing import NamedTuple

from evenhand._utils.dependencies import require_extra
from evenhand._utils.exceptions import InputError, check_choice
from evenhand._utils.filesystem import write_json, write_text
from evenhand._utils.version import VERSION
lazy from evenhand._report.page import render_sections
lazy from evenhand._studies import controlled, fair_members, uncertainty_fairness, vision
lazy from evenhand._studies.study import Study

FORMAT_VERSION = 1
_ENSEMBLE_PAPER = "The Disparate Benefits of Deep Ensembles (Schweighofer et al. 2025)"
_UNCERTAINTY_PAPER = "Uncertainty-based Fairness Measures (Kuzucu et al. 2024)"
# NamedTuple evaluates its annotations, so without this alias every command would import `Study` and NumPy at start-up.
type _StudyFunction = Callable[[Study], None]


class StudySpec(NamedTuple):
    """A study's entry point, and its description in the output of `evenhand reproduce`."""

    # A lambda, so that the lazy import of the study resolves only when it runs.
    run: _StudyFunction
    paper: str
    # The files that --data must contain.
    required_data: str
    # The run time at the default size, on one core.
    run_time: str


STUDIES = {
    "diversity-dial": StudySpec(
        lambda study: controlled.run_diversity_dial(study), _ENSEMBLE_PAPER, "none", "1 minute"
    ),
    "fashion": StudySpec(
        lambda study: controlled.run_fashion(study), _ENSEMBLE_PAPER, "Fashion-MNIST's four IDX files", "2 minutes"
    ),
    "faces": StudySpec(
        lambda study: vision.run_faces(study),
        _ENSEMBLE_PAPER,
        "FairFace; and UTKFace, with --utkface",
        "45 minutes a target for 12,000 faces",
    ),
    "fair-members": StudySpec(
        lambda study: fair_members.run_fair_members(study),
        _ENSEMBLE_PAPER,
        "Adult and FairFace, in directories adult and fairface",
        "30 minutes",
    ),
    "chexpert": StudySpec(
        lambda study: vision.run_chexpert(study), _ENSEMBLE_PAPER, "CheXpert, with CHEXPERT DEMO.xlsx", "not timed"
    ),
    "synthetic": StudySpec(
        lambda study: uncertainty_fairness.run_synthetic(study), _UNCERTAINTY_PAPER, "none", "1 minute"
    ),
    "compas": StudySpec(
        lambda study: uncertainty_fairness.run_compas(study),
        _UNCERTAINTY_PAPER,
        "compas-scores-two-years.csv",
        "3 minutes",
    ),
    "adult": StudySpec(
        lambda study: uncertainty_fairness.run_adult(study),
        _UNCERTAINTY_PAPER,
        "adult.data and adult.test",
        "4 minutes",
    ),
    "dvlog": StudySpec(
        lambda study: uncertainty_fairness.run_dvlog(study),
        _UNCERTAINTY_PAPER,
        "D-Vlog's features and labels.csv",
        "not timed",
    ),
}


def run_study(name: str, study: Study) -> None:
    """Run the named study, and write results.json and report.html in its output directory."""
    check_choice("the study", name, STUDIES)
    require_extra("train", "reproduce")
    if name != "faces" and (study.ablation or study.utkface):
        raise InputError(f"--ablation and --utkface apply only to the study faces, not to {name}.")
    if study.tasks and name not in ("faces", "chexpert", "fair-members"):
        raise InputError(f"--task applies only to the studies faces, chexpert and fair-members, not to {name}.")
    STUDIES[name].run(study)
    sizes = {"runs": study.runs, "members": study.members, "epochs": study.epochs}
    options = {"full": study.full, "seed": study.seed, **sizes, "tasks": list(study.tasks), "ablation": study.ablation}
    header = {"format": "evenhand.study", "format_version": FORMAT_VERSION, "study": name, "version": VERSION}
    write_json(study.output_directory / "results.json", header | {"options": options, "figures": study.figures})
    base_size = "the paper's size" if study.full else "the default size"
    size_text = ", ".join([base_size, *(f"{option} {value}" for option, value in sizes.items() if value)])
    subtitle = f"{STUDIES[name].paper}, at {size_text}, seed {study.seed}. evenhand {VERSION}."
    write_text(
        study.output_directory / "report.html", render_sections(f"Reproduction: {name}", subtitle, study.sections)
    )
