"""The `evenhand demo` command."""

from pathlib import Path

from evenhand._cli.flags import Options, define_command
from evenhand._cli.output import ResultOutput, declare_output_flags
lazy from evenhand._studies.demo import run_demo_audit


@define_command(declare_output_flags)
def demo(flags: Options) -> None:
    """Audit a real deep ensemble, offline, and write evenhand-demo.html."""
    ResultOutput({"html": Path("evenhand-demo.html")} | flags).emit_result(run_demo_audit())
