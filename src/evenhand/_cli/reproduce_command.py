"""The `evenhand reproduce` command."""

from pathlib import Path
from typing import Annotated

import typer

from evenhand._cli.flags import Options, declare_flag, define_command
from evenhand._cli.output import get_terminal_width
from evenhand._cli.workers import declare_worker_flags, open_executor
from evenhand._studies.studies import STUDIES, run_study
from evenhand._utils.exceptions import InputError, check_count
from evenhand._utils.text import escape_unprintable
lazy from evenhand._report.blocks import Table
lazy from evenhand._report.terminal import format_table
lazy from evenhand._studies.study import Study


@define_command(declare_worker_flags)
def reproduce(
    flags: Options,
    study: Annotated[
        str | None, typer.Argument(metavar="STUDY", description="The study to run. Omit it to list the studies.")
    ] = None,
    data: Annotated[Path | None, declare_flag("DIR", "The data set's directory.")] = None,
    out: Annotated[
        Path | None, declare_flag("DIR", "For results.json and report.html. The same command resumes.")
    ] = None,
    full: Annotated[bool, typer.Option("--full", description="Run at the paper's full size.")] = False,
    task: Annotated[
        list[str] | None, declare_flag("TARGET/ATTRIBUTE", "Only this task, such as age/gender. Repeatable.")
    ] = None,
    ablation: Annotated[str | None, declare_flag("NAME", "For faces: size, architecture or mixed.")] = None,
    utkface: Annotated[Path | None, declare_flag("DIR", "For faces: test on UTKFace too.")] = None,
    runs: Annotated[int | None, declare_flag("R", "Override the number of runs or seeds.")] = None,
    members: Annotated[int | None, declare_flag("M", "Override the number of members.")] = None,
    epochs: Annotated[int | None, declare_flag("N", "Override the number of epochs.")] = None,
    seed: Annotated[int, declare_flag("N", "The first seed, for data and models. Default 0.")] = 0,
) -> None:
    """Run one of the two papers' experiments, and compare it with the published results."""
    if study is None:
        rows = [[name, entry.required_data, entry.run_time] for name, entry in STUDIES.items()]
        table = Table("", ["Study", "Needs in --data", "Time on one core"], rows, text_columns=3)
        print(format_table(table, get_terminal_width()))
        return
    if out is None:
        raise InputError("the output directory is required. Give --out DIR.")
    for name, size, minimum in (("runs", runs, 1), ("members", members, 2), ("epochs", epochs, 1), ("seed", seed, 0)):
        check_count(f"--{name}", minimum if size is None else size, minimum)
    with open_executor(flags) as executor:
        study_run = Study(out, data, full, seed, runs, members, epochs, task or (), ablation, utkface, executor)
        run_study(study, study_run)
    first_table = study_run.build_table(next(row["table"] for row in study_run.figures), "")
    print(format_table(first_table, get_terminal_width()))
    print(f"Wrote results.json and report.html in {escape_unprintable(str(out.absolute()))}")
