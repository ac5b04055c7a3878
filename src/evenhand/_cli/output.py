"""The output flags: writing a result to files, printing it, and exiting with the gate's status."""

import shutil
import sys
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from evenhand._cli.flags import Options, declare_flag, set_help_heading
from evenhand._utils.exceptions import InputError, check_choice, check_count
from evenhand._utils.filesystem import RESULT_FORMAT, check_writable
from evenhand._utils.text import escape_unprintable
lazy from evenhand._api.result import Result
lazy from evenhand._io.formats import TABLE_SUFFIXES, get_suffix
lazy from evenhand._report.disclosure import DEFAULT_MIN_GROUP_SIZE
lazy from evenhand._report.terminal import render_text

_EXIT_GATE_FAILED = 1
_MAX_TERMINAL_WIDTH = 120


@set_help_heading("Saving the result")
def declare_output_flags(
    html: Annotated[Path | None, declare_flag("OUT", "Save the report, as one self-contained page.")] = None,
    json: Annotated[Path | None, declare_flag("OUT", "Save the full result as JSON.")] = None,
    markdown: Annotated[Path | None, declare_flag("OUT", "Save a summary for a pull request or model card.")] = None,
    excel: Annotated[Path | None, declare_flag("OUT", "Save the tables as a workbook.")] = None,
    min_group_size: Annotated[
        int | None, declare_flag("N", "In reports, a group with fewer rows shows no values. Default 5.")
    ] = None,
    show_ids: Annotated[bool | None, declare_flag(None, "Write the ids of counterfactual pairs.", "--show-ids")] = None,
) -> None:
    """Declare the flags for output files. Only the signature is used."""


def check_outputs(outputs: Iterable[Path], flags: Options, *extra_inputs: Path | None) -> None:
    """Validate the output paths before any work, so that an invalid one cannot waste or partly save a run."""
    inputs = [*flags.get("files", []), *flags.get("with_", []), *filter(None, extra_inputs)]
    inputs += [file for directory in inputs if directory.is_dir() for file in directory.rglob("*.parquet")]
    if flags.get("stack"):
        inputs += [
            file
            for directory in inputs
            if directory.is_dir()
            for file in directory.rglob("*")
            if get_suffix(file) in TABLE_SUFFIXES
        ]
    targets = [check_writable(path, inputs) for path in outputs]
    if len(set(targets)) < len(targets):
        raise InputError("two outputs have the same name, and one would replace the other. Name them differently.")


def get_terminal_width() -> int:
    return min(shutil.get_terminal_size().columns, _MAX_TERMINAL_WIDTH) if sys.stdout.isatty() else _MAX_TERMINAL_WIDTH


class ResultOutput:
    """A command's outputs. The constructor removes the output flags from `flags`, and validates them."""

    def __init__(
        self,
        flags: Options,
        inputs: Sequence[Path | None] = (),
        fail_on: str | None = None,
        gate_levels: Sequence[str] = (),
        extra_outputs: Sequence[Path] = (),
    ) -> None:
        formats = {"json": RESULT_FORMAT, "html": "HTML", "markdown": "Markdown", "excel": "Excel"}
        self.paths: dict[str, Path] = {name: flags.pop(name) for name in formats if name in flags}
        self.fail_on = fail_on
        self.show_ids = bool(flags.pop("show_ids", False))
        self.min_group_size = check_count("--min-group-size", flags.pop("min_group_size", DEFAULT_MIN_GROUP_SIZE))
        side_table_arguments = [argument for path in flags.get("with_", []) for argument in ("--with", str(path))]
        self.input_arguments = [*map(str, flags.get("files", [])), *side_table_arguments]
        check_outputs([*extra_outputs, *self.paths.values()], flags, *inputs)
        for name, path in self.paths.items():
            check_writable(path, output_format=formats[name])
        if fail_on is not None:
            check_choice("--fail-on", fail_on, gate_levels)

    def emit_result(self, result: Result, preamble: str = "") -> None:
        """Write the files, print the summary, and apply the gate. Files come first, so a terminal error loses none."""
        for name, path in self.paths.items():
            options = {} if name == "json" else {"min_group_size": self.min_group_size}
            getattr(result, f"write_{name}")(path, show_ids=self.show_ids, **options)
        render = partial(render_text, width=get_terminal_width(), colour=True)
        text = result._render(render, self.min_group_size, show_ids=self.show_ids, input_arguments=self.input_arguments)
        typer.echo(preamble + text)
        for path in self.paths.values():
            print(f"Wrote {escape_unprintable(str(path.absolute()))}")
        if self.fail_on is not None:
            print(result._format_gate_line(self.fail_on))
            raise typer.Exit(_EXIT_GATE_FAILED if result._get_gate_failure(self.fail_on) else 0)
