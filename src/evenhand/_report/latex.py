"""The table of disparate benefits as a LaTeX tabular, which requires only the booktabs package."""

import re

from evenhand._report.benefit_sections import format_delta_name, format_pair_name
from evenhand._schema.benefit_summary import SIGNIFICANCE_LEVEL, DeltaRow, TaskSummaries
from evenhand._utils.text import escape_unprintable, format_grouping_name

# A row that starts with "[" or "*" would be read as an argument of the preceding line break.
_REPLACEMENTS = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {character: f"{{{character}}}" for character in "[]*"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "`": r"\textasciigrave{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}
    | {"×": r"$\times$", "−": "$-$", "≤": r"$\leq$", "≥": r"$\geq$", "Δ": r"$\Delta$"}
)
_LIGATURE = re.compile(r"([-',])(?=\1)")


def escape_latex(text: str) -> str:
    """Return LaTeX source that typesets `text` literally."""
    return _LIGATURE.sub(r"\1{}", escape_unprintable(text).translate(_REPLACEMENTS))


def _is_non_normal(row: DeltaRow) -> bool:
    return row["normality_p_value"] is not None and row["normality_p_value"] < SIGNIFICANCE_LEVEL


def _format_delta(row: DeltaRow, digits: int) -> str:
    if row["delta"] is None:
        return "--"
    text = f"{row['delta']:z.{digits}f}"
    text = rf"\mathbf{{{text}}}" if row["significant"] else text
    subscript = "" if row["run_sd"] is None else rf"_{{\pm {row['run_sd']:.{digits}f}}}"
    superscript = r"^{\dagger}" if _is_non_normal(row) else ""
    return f"${text}{subscript}{superscript}$"


def render_latex(summaries: TaskSummaries, digits: int) -> str:
    """Return a tabular with a row for each task, grouping and pair of groups."""
    pairs = [(grouping, pair) for grouping in summaries.groupings for pair in grouping.pairs]
    header = ["Task", "Attribute", "Groups", *map(format_delta_name, pairs[0][1].deltas)]
    lines = [rf"\begin{{tabular}}{{lll{'r' * (len(header) - 3)}}}", r"\toprule"]
    lines += [" & ".join(map(escape_latex, header)) + r" \\", r"\midrule"]
    for grouping, pair in pairs:
        names = grouping.task, format_grouping_name(grouping.by), format_pair_name(pair)
        cells = [*map(escape_latex, names), *(_format_delta(row, digits) for row in pair.deltas.values())]
        lines.append(" & ".join(cells) + r" \\")
    lines.append(r"\bottomrule")
    rows = summaries.list_delta_rows()
    notes = {
        r"Mean $\pm$ sd over runs.": any(row["run_sd"] is not None for row in rows),
        f"Bold: $p < {SIGNIFICANCE_LEVEL}$ ($t$-test).": any(row["significant"] is not None for row in rows),
        r"$\dagger$: Shapiro-Wilk rejects normality.": any(map(_is_non_normal, rows)),
    }
    if note := " ".join(text for text, applies in notes.items() if applies):
        lines.append(rf"\multicolumn{{{len(header)}}}{{l}}{{\footnotesize {note}}}")
    return "\n".join([*lines, r"\end{tabular}", ""])
