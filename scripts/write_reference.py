"""Write the manual's tables of commands and measures to build/reference. docs/conf.py runs this on every build.

python -m scripts.write_reference
"""

from collections.abc import Iterable, Iterator
from pathlib import Path

from evenhand._measures.base import MeasureSpec
from evenhand._measures.counterfactual import PAIR_MEASURES
from evenhand._measures.tasks import MEASURES, POOLED_MEASURES, REGRESSION_MEASURES
from scripts.surface import get_commands

OUTPUT_DIRECTORY = Path(__file__).parents[1] / "build/reference"


def _render_commands() -> Iterator[str]:
    first_command_by_line: dict[str, str] = {}
    for name, command in get_commands().items():
        yield f"\n## `evenhand {name}`\n\n{command.help.splitlines()[0]}\n\n| Flag | Meaning |\n|---|---|"
        repeated: dict[str, list[str]] = {}
        for parameter in command.params:
            flag_names = parameter.opts + parameter.secondary_opts if parameter.opts[0].startswith("-") else []
            usage = " ".join(filter(None, [" / ".join(flag_names), parameter.metavar])).replace("|", r"\|")
            if first_command_by_line.setdefault(line := f"| `{usage}` | {parameter.help} |", name) == name:
                yield line
            else:
                repeated.setdefault(first_command_by_line[line], []).append(f"`{(flag_names or [usage])[0]}`")
        yield from (f"\nAs for `{other}`: {', '.join(flags)}." for other, flags in repeated.items())


def _render_measure_table(measures: Iterable[MeasureSpec]) -> Iterator[str]:
    yield "| Name | Meaning | Better | Needs |\n|---|---|---|---|"
    for measure in measures:
        name = f"`{measure.name}`{' (gaps only)' if measure.gap_form else ''}"
        requirements = ", ".join(measure.requirements).replace("_", " ")
        yield f"| {name} | {measure.description} | {measure.better or ''} | {requirements} |"


def _render_measures() -> Iterator[str]:
    yield "## Classification\n"
    yield from _render_measure_table([*MEASURES.values(), *POOLED_MEASURES.values(), *PAIR_MEASURES])
    yield "\n## Regression\n"
    yield from _render_measure_table(REGRESSION_MEASURES.values())


def write_reference() -> None:
    OUTPUT_DIRECTORY.mkdir(parents=True, exist_ok=True)
    for name, lines in {"commands.md": _render_commands(), "measures.md": _render_measures()}.items():
        (OUTPUT_DIRECTORY / name).write_text("\n".join(lines) + "\n", encoding="utf-8")


if __name__ == "__main__":
    write_reference()
