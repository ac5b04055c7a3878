"""`Result`: the base class of results, with their tables, findings, gates and output files."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import polars as pl
lazy from matplotlib.figure import Figure

from evenhand._report.disclosure import DEFAULT_MIN_GROUP_SIZE, apply_disclosure_filter, remove_ids
from evenhand._report.messages import format_gate_line
from evenhand._report.metrics import flatten_metrics
from evenhand._schema.findings import Finding
from evenhand._schema.frames import build_frame, flatten_list_columns
from evenhand._schema.lazy_table import build_lazy_tables
from evenhand._schema.tables import FindingRow, GateFailure, TestRow
from evenhand._utils.exceptions import InputError, check_choice
from evenhand._utils.filesystem import PathLike, replace_atomically, write_json, write_text
lazy from evenhand._report.blocks import Report
lazy from evenhand._report.figures import draw_figures
lazy from evenhand._report.markdown import render_markdown
lazy from evenhand._report.page import render_notebook, render_page
lazy from evenhand._report.reports import build_report
lazy from evenhand._report.terminal import render_text
lazy from evenhand._report.workbook import build_summary_sheet, build_workbook


class Result:
    """The findings and tables of an analysis. The entry points and `read_audit` create instances of its subclasses.

    Args:
        document: The stored form of the result.
        sources: The input files, which the `write_*` methods refuse to overwrite.
        read_from: The file that `document` was read from, if any, for error messages.
    """

    _TABLES: ClassVar[dict[str, type]]
    # The tables that `metrics` reads, and the allowed values of `fail_on`, with the strictest last.
    _METRIC_TABLES: ClassVar[Sequence[str]]
    _GATES: ClassVar[Sequence[str]] = ("exceeds",)

    def __init__(
        self, document: dict[str, Any], sources: Sequence[Path] = (), read_from: PathLike | None = None
    ) -> None:
        self._read_from = read_from
        self._document = document
        self._sources = tuple(sources)

    def _build_frame(self, table: str) -> pl.DataFrame:
        rows = self._document.get(table, (self._document.get("repair") or {}).get(table, []))
        data_frame = build_frame(rows, self._TABLES[table])
        if self._document["meta"].get("outputs"):
            return data_frame.with_columns(pl.Series("output", [row.get("output") for row in rows], pl.String))
        return data_frame

    @property
    def findings(self) -> tuple[Finding, ...]:
        """A tuple of `Finding` objects, with the most important first."""
        rows = copy.deepcopy(self._document["findings"])
        return tuple(Finding(row["code"], row["verdict"], row["message"], row["evidence"]) for row in rows)

    @property
    def meta(self) -> dict[str, Any]:
        """A dict of the input's size and hash, every option, the library version and the date."""
        return dict(copy.deepcopy(self._document["meta"]))

    @property
    def tests(self) -> pl.DataFrame:
        """A data frame of the tests. Each verdict follows from its interval and limits, and the gates from the rows."""
        return build_frame(self._document.get("tests", []), TestRow)

    @property
    def unassessed(self) -> pl.DataFrame:
        """A data frame of each requested group and measure that got no verdict, with the reason."""
        return self._build_frame("unassessed")

    def table(self, name: str) -> pl.DataFrame:
        """Return a table in a flat form that suits CSV, SQL or a pivot.

        Args:
            name: The name of one of the result's tables, or "findings".

        Returns:
            A data frame in which each list is joined by ", ".
        """
        check_choice("name", name, ["findings", *self._TABLES])
        return (
            build_frame(self._document[name], FindingRow)
            if name == "findings"
            else flatten_list_columns(self._build_frame(name))
        )

    def metrics(self) -> dict[str, float]:
        """Flatten the estimates and the counts of verdicts, for an experiment tracker.

        Returns:
            A dict of numbers, with keys that MLflow accepts.
        """
        return flatten_metrics(self._document, self._METRIC_TABLES)

    def write_json(self, path: PathLike, *, show_ids: bool = False) -> None:
        """Save the result as strict JSON, which `read_audit` opens.

        Args:
            path: The file to write. An existing file is replaced, unless it is one of the inputs.
            show_ids: Whether to write the ids of counterfactual pairs.
        """
        document = build_lazy_tables(self._document)
        write_json(path, document if show_ids else remove_ids(document), self._sources, indent=None)

    def write_html(
        self, path: PathLike, *, min_group_size: int = DEFAULT_MIN_GROUP_SIZE, show_ids: bool = False
    ) -> None:
        """Save the report as one printable HTML page that needs no network and no script.

        Args:
            path: The file to write. An existing file is replaced, unless it is one of the inputs.
            min_group_size: A group with fewer rows shows its row count and no values.
            show_ids: Whether to write the ids of counterfactual pairs.
        """
        write_text(path, self._render(render_page, min_group_size, show_ids=show_ids), self._sources)

    def write_markdown(
        self, path: PathLike, *, min_group_size: int = DEFAULT_MIN_GROUP_SIZE, show_ids: bool = False
    ) -> None:
        """Save a short Markdown summary, for a pull request or a model card.

        Args:
            path: The file to write. An existing file is replaced, unless it is one of the inputs.
            min_group_size: A group with fewer rows shows its row count and no values.
            show_ids: Whether to write the ids of counterfactual pairs.
        """
        write_text(path, self._render(render_markdown, min_group_size, show_ids=show_ids), self._sources)

    def write_excel(
        self, path: PathLike, *, min_group_size: int = DEFAULT_MIN_GROUP_SIZE, show_ids: bool = False
    ) -> None:
        """Save an Excel workbook with the summary, the findings and each table that has rows.

        Args:
            path: The file to write. An existing file is replaced, unless it is one of the inputs.
            min_group_size: A group with fewer rows shows its row count and no values.
            show_ids: Whether to write the ids of counterfactual pairs.
        """
        with self._report_damaged_file():
            document = apply_disclosure_filter(self._document, min_group_size, show_ids=show_ids)
            filtered = type(self)(document)
            sheets = {
                "summary": build_summary_sheet(build_report(document)),
                "tests": flatten_list_columns(filtered.tests),
            }
            sheets |= {name: filtered.table(name) for name in ("findings", *self._TABLES)}
        content = build_workbook(sheets, document["meta"])
        with replace_atomically(path, self._sources) as temporary_path:
            temporary_path.write_bytes(content)

    def figures(self) -> dict[str, Figure]:
        """Draw every chart, including those that the HTML report omits.

        Returns:
            The matplotlib figures by name, such as "roc/sex".
        """
        return self._render(draw_figures, all_charts=True)

    def assert_passes(self, *, fail_on: str | None = None) -> None:
        """Assert that the gate passes, for use in a test suite.

        Args:
            fail_on: The gate, as for `passes`. Default: the strictest one.

        Raises:
            AssertionError: The gate fails. The message lists the failing findings.
        """
        __tracebackhide__ = True
        fail_on = fail_on or self._GATES[-1]
        if self._get_gate_failure(fail_on):
            findings = apply_disclosure_filter(self._document)["findings"]
            failing = [row["message"] for row in findings if row["verdict"] in (self._GATES[0], fail_on)]
            raise AssertionError("\n- ".join([self._format_gate_line(fail_on), *failing]))

    def _get_gate_name(self, fail_on: str) -> str:
        check_choice("fail_on", fail_on, self._GATES)
        return "strict" if fail_on == "inconclusive" else "lenient"

    def _get_gate_failure(self, fail_on: str) -> GateFailure | None:
        return self._document["gates"][self._get_gate_name(fail_on)]

    def _format_gate_line(self, fail_on: str) -> str:
        with self._report_damaged_file():
            return format_gate_line(self._document, self._get_gate_name(fail_on))

    def _render[T](
        self,
        renderer: Callable[[Report], T],
        min_group_size: int = DEFAULT_MIN_GROUP_SIZE,
        *,
        show_ids: bool = False,
        **view_options: Any,
    ) -> T:
        with self._report_damaged_file():
            document = apply_disclosure_filter(self._document, min_group_size, show_ids=show_ids)
            return renderer(build_report(document, **view_options))

    @contextmanager
    def _report_damaged_file(self) -> Iterator[None]:
        """Convert errors from a stored file whose tables are each valid but mutually inconsistent to `InputError`."""
        try:
            yield
        except (LookupError, StopIteration, TypeError, ValueError, AttributeError, ArithmeticError) as error:
            if self._read_from is None or isinstance(error, InputError):
                raise
            raise InputError(f"{self._read_from} is damaged: its tables and findings are inconsistent.") from error

    def _repr_html_(self) -> str:
        return self._render(render_notebook)

    def __repr__(self) -> str:
        return self._render(partial(render_text, width=100))
