"""`summarize_benefits`: the table and figures of Schweighofer et al. (2025), for any tasks."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import polars as pl
lazy from matplotlib.figure import Figure

from evenhand._analysis.benefit_summary import summarize_tasks
from evenhand._api.result_types import Audit
from evenhand._report.benefit_sections import build_benefit_sections, build_delta_table
from evenhand._report.blocks import Report
from evenhand._report.disclosure import DEFAULT_MIN_GROUP_SIZE, apply_disclosure_filter
from evenhand._report.latex import render_latex
from evenhand._report.reports import list_warnings
from evenhand._schema.benefit_summary import DeltaRow, TaskSummaries
from evenhand._schema.frames import build_frame
from evenhand._utils.exceptions import InputError, check_choice, check_count, check_number, quote_value
from evenhand._utils.filesystem import PathLike, write_text
from evenhand._utils.text import format_grouping_name, pluralize
from evenhand._utils.version import VERSION
lazy from evenhand._report.figures import draw_figures
lazy from evenhand._report.page import render_notebook, render_page
lazy from evenhand._report.terminal import render_text

# The audits of one task must agree in these keys of `meta`.
_TASK_KEYS = ("rows", "labelled_rows", "label", "classes", "members")
# The policies that are averaged must agree in these keys of their records.
_POLICY_KEYS = ("tolerance", "ratio", "at_least", "select", "confidence", "objective", "costs", "randomise")


class BenefitSummary:
    """The result of `summarize_benefits`."""

    def __init__(self, audits_by_task: Mapping[str, Sequence[Audit]], performance: str) -> None:
        self._audits_by_task, self._performance = audits_by_task, performance

    def _summarize(self, min_group_size: int = 1) -> TaskSummaries:
        documents_by_task = {
            task: [apply_disclosure_filter(audit._document, min_group_size) for audit in audits]
            for task, audits in self._audits_by_task.items()
        }
        return summarize_tasks(documents_by_task, self._performance)

    def _build_report(self, min_group_size: int = DEFAULT_MIN_GROUP_SIZE) -> Report:
        summaries = self._summarize(min_group_size)
        warnings = [
            f"{task}: {message}"
            for task, audits in self._audits_by_task.items()
            for audit in audits
            for message in list_warnings(apply_disclosure_filter(audit._document, min_group_size))
        ]
        return Report(
            "Disparate benefits",
            pluralize(len(self._audits_by_task), "task"),
            lambda: build_benefit_sections(summaries),
            warnings=list(dict.fromkeys(warnings)),
            value_tables=[build_delta_table(summaries)],
            footer=f"evenhand {VERSION}",
        )

    @property
    def table(self) -> pl.DataFrame:
        """A data frame of each task's, grouping's and measure's `delta`, `run_sd`, p-values and `significant`."""
        return build_frame(self._summarize().list_delta_rows(), DeltaRow)

    def to_latex(self, *, digits: int = 3, min_group_size: int = DEFAULT_MIN_GROUP_SIZE) -> str:
        """Format the table for a paper, with the significant values in bold.

        Args:
            digits: The number of decimal places.
            min_group_size: A group with fewer rows shows no values.

        Returns:
            A `tabular` environment, which requires the booktabs package.
        """
        return render_latex(self._summarize(min_group_size), check_count("digits", digits))

    def figures(self, *, width: float = 3.25) -> dict[str, Figure]:
        """Draw every chart.

        Args:
            width: The width of each figure in inches. The default is one column of a two-column paper.

        Returns:
            The matplotlib figures by name, such as "size/income/sex".
        """
        return draw_figures(self._build_report(), check_number("width", width, 2, 20, closed=True))

    def write_html(self, path: PathLike, *, min_group_size: int = DEFAULT_MIN_GROUP_SIZE) -> None:
        """Save the tables and charts as one HTML page that needs no network.

        Args:
            path: The file to write. An existing file is replaced, unless it is one of the audits' inputs.
            min_group_size: A group with fewer rows shows no values.
        """
        sources = [source for audits in self._audits_by_task.values() for audit in audits for source in audit._sources]
        write_text(path, render_page(self._build_report(min_group_size)), sources)

    def _repr_html_(self) -> str:
        return render_notebook(self._build_report())

    def __repr__(self) -> str:
        return render_text(self._build_report(), width=120)


def summarize_benefits(
    audits: Mapping[str, Audit | Sequence[Audit]], *, performance: Literal["accuracy", "auroc"] = "accuracy"
) -> BenefitSummary:
    """Summarize how ensembling changes performance and the gaps between groups, as Schweighofer et al. (2025) do.

    Each delta is the ensemble's value minus the mean of its members' values. SPD and EOD are the group with the higher
    base rate minus the other; on a tie, the audit's reference group is second. With more than two groups, each is
    paired with the reference group. `significant` requires a t-test over runs with p < 0.05, and a Shapiro-Wilk test
    with p >= 0.05. It is null with fewer than 3 runs, or if all runs have the same delta.

    Args:
        audits: Each task's audit of a binary ensemble with labels, by task name. To compare mitigation methods, give a
            list: that audit, followed by audits of the same rows with `policy` and `validation`, such as one per run.
        performance: The performance measure of the table: "accuracy" or "auroc".

    Returns:
        A `BenefitSummary`, with the table, the figures and the page.

    Raises:
        InputError: An audit has one member, one group, no labels or other than two classes; or a task's audits are of
            different rows.

    Example:
        >>> import evenhand as eh
        >>> scores = [[0.9, 0.4, 0.1, 0.1] * 50, [0.4, 0.9, 0.1, 0.1] * 50]
        >>> test = eh.Predictions(scores, dims="member,row", labels=[1, 1, 0, 0] * 50, groups={"sex": list("MF") * 100})
        >>> eh.summarize_benefits({"hiring": eh.audit(test)}).table["delta"][0]
        0.25
    """
    check_choice("performance", performance, ("accuracy", "auroc"))
    if not isinstance(audits, Mapping) or not audits or not all(isinstance(task, str) for task in audits):
        raise InputError('audits must be a non-empty dict of audits by task name, such as {"income": audit}.')
    audits_by_task = {task: list(value) if isinstance(value, Sequence) else [value] for task, value in audits.items()}
    for task, task_audits in audits_by_task.items():
        name = f"audits[{quote_value(task)}]"
        if not task_audits or not all(isinstance(audit, Audit) for audit in task_audits):
            raise InputError(f"{name} must be the result of audit(...) or read_audit(...), or a list of those.")
        documents = [audit._document for audit in task_audits]
        _validate_ensemble_audit(name, documents[0])
        _validate_policy_audits(name, documents)
    return BenefitSummary(audits_by_task, performance)


def _validate_ensemble_audit(name: str, document: Mapping[str, Any]) -> None:
    meta = document["meta"]
    if meta.get("outputs"):
        raise InputError(f"{name} has several labels. Audit each label separately, and pass it as its own task.")
    if len(meta["classes"]) != 2:
        actual = f"has {pluralize(len(meta['classes']), 'class')}" if meta["classes"] else "is of a regression model"
        raise InputError(f"{name} {actual}, but SPD, EOD and AOD require two classes. See the audit's benefits table.")
    if meta["members"] == 1:
        raise InputError(f"{name} has one member, so it has no gain from ensembling. Audit each member's scores.")
    if not meta["labelled_rows"]:
        raise InputError(f"{name} has no labels, which accuracy, EOD and AOD require.")
    if meta.get("checks_only"):
        raise InputError(f"{name} was made with checks_only=True, so it lacks the measures of the summary.")
    for by in meta["by"]:
        if sum(row["by"] == by and not row.get("excluded") for row in document["population"]) < 2:
            raise InputError(f"{name} has fewer than two groups to compare by {format_grouping_name(by)}.")


def _validate_policy_audits(name: str, documents: Sequence[Mapping[str, Any]]) -> None:
    """Check that the audits after the first have a trade-off, and that those to be averaged are comparable."""
    first_policies: dict[tuple[str, ...], Mapping[str, Any]] = {}
    for index, document in enumerate(documents):
        for key in _TASK_KEYS:
            if (actual := document["meta"].get(key)) != (expected := documents[0]["meta"].get(key)):
                raise InputError(f"{name}[{index}] has {key}={actual!r}, but the task's first audit has {expected!r}.")
        mitigation = document["repair"]
        if not (mitigation and mitigation["trade_off"]):
            if index:
                raise InputError(
                    f"{name}[{index}] was not given policy and validation. To summarize several runs, audit one "
                    "Predictions that has a run axis."
                )
            continue
        policy = mitigation["policy"]
        first_policy = first_policies.setdefault((policy["constraint"], *mitigation["by"]), policy)
        for key in _POLICY_KEYS:
            if policy.get(key) != first_policy.get(key):
                raise InputError(
                    f"{name} has {policy['constraint']} policies with {key}={first_policy.get(key)!r} and "
                    f"{key}={policy.get(key)!r}. Their results are averaged, so fit them with the same options."
                )
