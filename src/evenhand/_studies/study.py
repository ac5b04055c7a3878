"""`Study`: the options of one reproduction, and the results and report sections that it accumulates."""

from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

import evenhand.train as training
from evenhand._data.predictions import Predictions
from evenhand._report.blocks import Block, Cell, Section, Table
from evenhand._utils.arrays import to_json_number, to_json_numbers
from evenhand._utils.exceptions import InputError

Row = dict[str, Any]


@dataclass
class Study:
    """The options of `evenhand reproduce`, and the results so far. `figures` has one record per table cell."""

    output_directory: Path
    data: Path | None = None
    # Whether to use the paper's sizes instead of the smaller defaults.
    full: bool = False
    seed: int = 0
    # If set, these three override the study's sizes.
    runs: int | None = None
    members: int | None = None
    epochs: int | None = None
    tasks: Sequence[str] = ()
    ablation: str | None = None
    utkface: Path | None = None
    executor: Executor | None = None
    figures: list[Row] = field(default_factory=list)
    sections: list[Section] = field(default_factory=list)

    @property
    def data_directory(self) -> Path:
        """The value of `--data`, for a study that requires it."""
        if self.data is None:
            raise InputError("this study requires --data DIR. Run evenhand reproduce with no study to list its files.")
        return self.data

    def get_seeds(self, default_count: int, full_count: int = 10) -> range:
        """Return consecutive seeds: `runs` of them if it is set, and otherwise the count for the study's size."""
        count = self.runs or (full_count if self.full else default_count)
        return range(self.seed, self.seed + count)

    def train_model(self, name: str, table: pl.DataFrame, **options: Any) -> training.Trained:
        """Train in the subdirectory `name`, so that an interrupted study resumes from its finished models."""
        # A study that does not pass `runs` repeats its training over `get_seeds` instead.
        sizes = {"members": self.members, "epochs": self.epochs, "runs": self.runs if "runs" in options else None}
        overrides = {option: size for option, size in sizes.items() if size}
        options = {"seed": self.seed} | options | overrides
        return training.train(table, out=self.output_directory / name, executor=self.executor, **options)

    def record_result(self, table: str, case: str, measure: str, estimate: float | None, **fields: Any) -> None:
        """Store one result in row `case` and column `measure` of `table`.

        `fields` are stored with it. Of these, `sd`, `published` and `note` are displayed below the estimate.
        """
        result = {"table": table, "case": case, "measure": measure, "estimate": estimate}
        self.figures.append(result | {"sd": None, "published": None, "note": ""} | fields)

    def record_run_mean(
        self, table: str, case: str, measure: str, values: Sequence[float | None], **fields: Any
    ) -> None:
        """Store the mean and standard deviation of one value for each run, ignoring None."""
        defined_values = np.array([value for value in values if value is not None])
        sd = to_json_number(defined_values.std(ddof=1)) if len(defined_values) > 1 else None
        mean = to_json_number(defined_values.mean()) if len(defined_values) else None
        stored_values = to_json_numbers(np.array(values, dtype=float))
        self.record_result(table, case, measure, mean, sd=sd, values=stored_values, **fields)

    def get_results(self, table: str, measure: str) -> list[Row]:
        """Return the results in one column of a table, in the order of recording."""
        return [result for result in self.figures if (result["table"], result["measure"]) == (table, measure)]

    def get_estimates(self, table: str, measure: str) -> list[float | None]:
        """Return the estimates in one column of a table."""
        return [result["estimate"] for result in self.get_results(table, measure)]

    def build_table(self, name: str, caption: str) -> Table:
        """Build the report table `name`, with a row for each case and a column for each measure."""
        results = [result for result in self.figures if result["table"] == name]
        cells = {(result["case"], result["measure"]): _format_cell(result) for result in results}
        cases = dict.fromkeys(case for case, _ in cells)
        measures = dict.fromkeys(measure for _, measure in cells)
        return Table(
            caption,
            ["", *measures],
            [[case, *(cells.get((case, measure), "") for measure in measures)] for case in cases],
            results,
        )

    def add_section(self, name: str, title: str, *blocks: Block) -> None:
        """Append a section to the report."""
        self.sections.append(Section(name, title, list(blocks)))


def _format_number(value: float | None, format_spec: str) -> str:
    return "–" if value is None else format(value, format_spec).replace("-", "−")


def _format_cell(result: Row) -> Cell:
    # Ratios (F_*) and uncertainties (U_*) have three significant digits, and changes (Δ*) always have a sign.
    unsigned_format = ".3g" if result["measure"].startswith(("F_", "U_")) else ".3f"
    value_format = "+.3f" if result["measure"].startswith("Δ") else unsigned_format
    details = []
    if result["sd"] is not None:
        details.append(f"± {_format_number(result['sd'], unsigned_format)}")
    if result["note"]:
        details.append(result["note"].replace("(", "").replace(")", ""))
    if result["published"] is not None:
        details.append(f"paper: {_format_number(result['published'], value_format)}")
    return Cell(_format_number(result["estimate"], value_format), "; ".join(details))


def interleave_members(ensembles: Sequence[Predictions]) -> Predictions:
    """Build an ensemble whose member i is member i of `ensembles[i % len(ensembles)]`. All must score the same rows."""
    first = ensembles[0]
    member_scores = [ensembles[index % len(ensembles)].scores[:, index] for index in range(first.members)]
    scores, dims = np.stack(member_scores, axis=1), ("run", "member", "row")
    return Predictions(scores, dims=dims, labels=first.labels, positive=first.classes[1], groups=first.groups)


def find_row(table: pl.DataFrame, **conditions: Any) -> Row:
    """Return the first row of an audit table that has these column values, or {}. `measure` is required."""
    for row in table.filter(pl.col("measure") == conditions["measure"]).iter_rows(named=True):
        if all(row[column] == value for column, value in conditions.items()):
            return row
    return {}
