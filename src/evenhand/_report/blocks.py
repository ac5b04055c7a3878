"""The parts of a report, as plain data. The page, the terminal, Markdown and the figures all render these."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from evenhand._report.formatting import MISSING, VERDICT_LABELS, Kind, Row, format_interval, format_number
from evenhand._report.plots import CurvePlot, DotPlot, ForestRow

MAX_TABLE_ROWS = 60


@dataclass
class Cell:
    """A table cell. `detail` follows `text` in parentheses, and `verdict` precedes it as a badge."""

    text: str
    detail: str = ""
    verdict: str | None = None

    def __str__(self) -> str:
        badge = " ".join(VERDICT_LABELS[self.verdict]) if self.verdict else ""
        return " ".join(filter(None, [badge, self.text, self.detail and f"({self.detail})"]))


@dataclass
class Table:
    """A table for display.

    Attributes:
        caption: Its title.
        header: The column names.
        rows: The formatted cells.
        records: The unformatted rows of the result that the cells show. The download is written from these.
        text_columns: The number of leading columns that are aligned left. The others hold numbers.
        headings: The text that precedes the row at each index, across all columns.
        forest: A forest plot, with one entry for each row.
        notes: Lines that follow the table.
    """

    caption: str
    header: Sequence[str]
    rows: Sequence[Sequence[str | Cell]]
    records: Sequence[Row] = ()
    text_columns: int = 1
    headings: Mapping[int, str] = field(default_factory=dict)
    forest: Sequence[ForestRow] = ()
    notes: list[str] = field(default_factory=list)
    kind = "table"


@dataclass
class Chart:
    """A plot with its title. `name` is its key in `figures()`."""

    name: str
    title: str
    plot: DotPlot | CurvePlot
    note: str = ""


@dataclass
class Charts:
    candidates: Sequence[Chart]
    kind = "charts"

    @property
    def charts(self) -> list[Chart]:
        return [chart for chart in self.candidates if not chart.plot.is_empty]


@dataclass
class Paragraph:
    """`kind` is heading, paragraph, aside or warning."""

    text: str
    kind: str = "paragraph"


@dataclass
class Summary:
    """A verdict with a sentence."""

    verdict: str | None
    text: str
    kind = "summary"


@dataclass
class Collapsible:
    """Blocks that are collapsed on a screen, and always printed."""

    summary: str
    blocks: Sequence[Block]
    kind = "collapsible"


type Block = Table | Charts | Paragraph | Summary | Collapsible
# Each column's name, and the function that formats its cell.
type Columns = dict[str, Callable[[Row], str | Cell]]


@dataclass
class Section:
    name: str
    title: str
    blocks: Sequence[Block]


@dataclass(frozen=True)
class NextStep:
    """`command` is a complete command line, or only flags. The page shows it only in its method section."""

    text: str
    command: str = ""


@dataclass
class Report:
    """What every output shows, in this order. Only the page and the figures call `build_sections`."""

    title: str
    scope: str
    build_sections: Callable[[], Sequence[Section]]
    # FAIL, INCONCLUSIVE or PASS, if the result has gates.
    status: str = ""
    status_reason: str = ""
    warnings: Sequence[str] = ()
    summaries: Sequence[Summary] = ()
    test_tables: Sequence[Table] = ()
    next_step: NextStep | None = None
    value_tables: Sequence[Table] = ()
    notes: Sequence[str] = ()
    footer: str = ""

    @property
    def headline(self) -> str:
        return f"{self.title}: {self.status} ({self.status_reason})" if self.status else self.title


def iterate_charts(blocks: Iterable[Block]) -> Iterator[Chart]:
    for block in blocks:
        if isinstance(block, Collapsible):
            yield from iterate_charts(block.blocks)
        elif isinstance(block, Charts):
            yield from block.charts


def format_estimate(row: Row | None, kind: Kind) -> Cell:
    """Return a cell with the row's estimate and interval."""
    if row is None:
        return Cell(MISSING)
    if row.get("suppressed"):
        return Cell("suppressed")
    return Cell(format_number(row["estimate"], kind), format_interval(row, kind, ", "))


def build_table(
    caption: str,
    records: Sequence[Row],
    columns: Columns,
    text_columns: int = 1,
    max_rows: int = MAX_TABLE_ROWS,
) -> Table:
    """Return a table with one row for each of the first `max_rows` records, without any column that is empty."""
    cells = {name: list(map(format_cell, records[:max_rows])) for name, format_cell in columns.items()}
    header = [name for name, column in cells.items() if any(map(str, column))]
    text_columns = sum(name in header for name in list(columns)[:text_columns])
    notes = [f"{len(records) - max_rows:,} more rows are not shown."] if len(records) > max_rows else []
    rows = list(zip(*(cells[name] for name in header), strict=True))
    return Table(caption, header, rows, records, text_columns, notes=notes)
