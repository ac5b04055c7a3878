"""Read a table from a workbook: select the sheet and header row, fill merged cells and drop totals rows."""

import io
import posixpath
import re
import zipfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from string import ascii_uppercase, digits
from typing import IO, NamedTuple
lazy from xml.etree import ElementTree

import polars as pl
lazy import fastexcel

from evenhand._io.table import InputTable
from evenhand._io.text import (
    HEADER_SEARCH_ROWS,
    ColumnFilter,
    build_table,
    count_requested_names,
    find_header_row,
)
from evenhand._utils.exceptions import InputError, format_list, quote_value
from evenhand._utils.serialization import read_bytes
from evenhand._utils.text import escape_unprintable

_MAX_EMPTY_CELLS = 2_000_000
_MAX_EMPTY_CELLS_PER_VALUE = 20
_BLOCK_BYTES = 2**22
# Longer than a match of any pattern below.
_BLOCK_OVERLAP_BYTES = 512
# The start tag of a cell, unless it is self-closing and so has no value.
_FILLED_CELL = r'<(?:[A-Za-z0-9_]+:)?c (?:[^<>]*\s)?r="[A-Z]{1,3}[0-9]{1,7}"[^>/]*>'
_MERGED_RANGE = re.compile(rb'mergeCell ref="([A-Z]+[0-9]+:[A-Z]+[0-9]+)"')
# A cell whose whole formula aggregates a range of its own column, such as SUM(B2:B100) in B101.
_TOTAL_CELL = re.compile(
    rb' r="([A-Z]{1,3})([0-9]{1,7})"[^>]{0,80}><(?:\w+:)?f[^>]{0,80}>'
    rb"(?:SUM|AVERAGE|MEDIAN|COUNTA?|SUBTOTAL)\((?:[0-9]+, ?)?\$?\1\$?[0-9]+:\$?\1\$?[0-9]+\)<"
)
_CELL_RANGE = re.compile(r"([A-Z]+)([0-9]+):([A-Z]+)([0-9]+)")
_ODS_TABLE = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"


class CellRange(NamedTuple):
    """A rectangle of cells, as zero-based row and column indices in the sheet."""

    rows: range
    columns: range


@dataclass(frozen=True)
class SheetLayout:
    """The merged ranges of a sheet, and the zero-based indices of its totals rows."""

    merged_ranges: list[CellRange] = field(default_factory=list)
    totals_rows: set[int] = field(default_factory=set)


def read_sheet_layout(path: Path, data: bytes, sheet_name: str) -> SheetLayout:
    """Read the layout of one sheet of the workbook `data`. The binary formats, .xls and .xlsb, give an empty layout.

    Raises:
        InputError: The workbook is damaged, or the sheet is too sparse to load.
    """
    if not zipfile.is_zipfile(io.BytesIO(data)):
        return SheetLayout()
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            if "xl/workbook.xml" in archive.namelist():
                return _read_xlsx_layout(path, archive, sheet_name)
            if "content.xml" in archive.namelist():
                return SheetLayout(list(_read_ods_merged_ranges(archive, sheet_name)))
    except (zipfile.BadZipFile, ElementTree.ParseError, LookupError, RuntimeError) as error:
        raise InputError(f"cannot read {path} as a workbook: {escape_unprintable(str(error))}.") from error
    return SheetLayout()


def _read_xlsx_layout(path: Path, archive: zipfile.ZipFile, sheet_name: str) -> SheetLayout:
    workbook = ElementTree.fromstring(archive.read("xl/workbook.xml"))
    sheet = {element.get("name"): element for element in workbook.iterfind(".//{*}sheet")}[sheet_name]
    attributes = {name.rpartition("}")[2]: value for name, value in sheet.items()}
    sheet_part = _read_relationships(archive, "xl/workbook.xml", "sheet")[attributes["id"]]

    layout = SheetLayout()
    cell_count = width = height = 0
    with archive.open(sheet_part) as file:
        for block in _iterate_overlapping_blocks(file):
            column_letters, row_numbers = _find_filled_cells(block)
            cell_count += len(row_numbers)
            width = max([width, *map(_parse_column, column_letters.unique())])
            height = max([height, *row_numbers.top_k(1)])
            layout.merged_ranges.extend(_parse_range(reference.decode()) for reference in _MERGED_RANGE.findall(block))
            if b"f>" in block:
                layout.totals_rows.update(int(row_number) - 1 for _, row_number in _TOTAL_CELL.findall(block))
    # fastexcel allocates every cell up to the last row and column that have a value.
    if width * height > _MAX_EMPTY_CELLS + _MAX_EMPTY_CELLS_PER_VALUE * cell_count:
        raise InputError(
            f"sheet {quote_value(sheet_name)} of {path} spans {width:,} columns and {height:,} rows, but is nearly "
            "empty. Clear the stray cells outside the table, or save it as CSV."
        )

    for table_part in _read_relationships(archive, sheet_part, "/table").values():
        table = ElementTree.fromstring(archive.read(table_part))
        if int(table.get("totalsRowCount", 0)):
            layout.totals_rows.add(_parse_range(table.attrib["ref"]).rows[-1])
    return layout


def _find_filled_cells(block: bytes) -> tuple[pl.Series, pl.Series]:
    """Return the column letters and the row number of each cell that has a value, in a block of a sheet's XML."""
    tags = pl.Series([block.decode("latin-1")]).str.extract_all(_FILLED_CELL).explode(empty_as_null=False)
    references = tags.str.slice(tags.str.find(r'\sr="') + 4).str.splitn('"', 2).struct[0]
    return references.str.strip_chars_end(digits), references.str.strip_chars_start(ascii_uppercase).cast(pl.Int64)


def _read_relationships(archive: zipfile.ZipFile, part: str, type_suffix: str) -> dict[str, str]:
    """Map relationship ids to archive paths, for the relationships of `part` whose type ends with `type_suffix`."""
    directory, filename = posixpath.split(part)
    relationships_part = f"{directory}/_rels/{filename}.rels"
    if relationships_part not in archive.namelist():
        return {}
    return {
        element.attrib["Id"]: posixpath.normpath(posixpath.join(directory, element.attrib["Target"])).lstrip("/")
        for element in ElementTree.fromstring(archive.read(relationships_part))
        if element.attrib["Type"].endswith(type_suffix)
    }


def _iterate_overlapping_blocks(file: IO[bytes]) -> Iterator[bytes]:
    overlap = b""
    while block := file.read(_BLOCK_BYTES):
        yield overlap + block
        overlap = block[-_BLOCK_OVERLAP_BYTES:]


def _parse_column(letters: str) -> int:
    """Convert column letters to a 1-based number: A is 1, and AA is 27."""
    return sum((ord(letter) - ord("A") + 1) * 26**power for power, letter in enumerate(reversed(letters)))


def _parse_range(reference: str) -> CellRange:
    first_column, first_row, last_column, last_row = _CELL_RANGE.findall(reference)[0]
    columns = range(_parse_column(first_column) - 1, _parse_column(last_column))
    return CellRange(range(int(first_row) - 1, int(last_row)), columns)


def _read_ods_merged_ranges(archive: zipfile.ZipFile, sheet_name: str) -> Iterator[CellRange]:
    def get_count(element: ElementTree.Element, attribute: str) -> int:
        return int(element.get(f"{_ODS_TABLE}number-{attribute}", 1))

    current_sheet, row_index = None, 0
    with archive.open("content.xml") as file:
        for event, element in ElementTree.iterparse(file, ("start", "end")):
            if event == "start" and element.tag == f"{_ODS_TABLE}table":
                current_sheet, row_index = element.get(f"{_ODS_TABLE}name"), 0
            elif event == "end" and element.tag == f"{_ODS_TABLE}table-row":
                column_index = 0
                for cell in element:
                    height, width = get_count(cell, "rows-spanned"), get_count(cell, "columns-spanned")
                    if current_sheet == sheet_name and height * width > 1:
                        yield CellRange(range(row_index, row_index + height), range(column_index, column_index + width))
                    column_index += get_count(cell, "columns-repeated")
                row_index += get_count(element, "rows-repeated")
                element.clear()


@dataclass(frozen=True)
class _Sheet:
    """A loaded sheet. Row and column indices are relative to `cells`, which starts at the first non-empty cell."""

    name: str
    cells: pl.DataFrame
    column_names: list[str | None]
    header_index: int
    merged_ranges: list[CellRange]
    totals_rows: list[int]


def read_workbook(
    path: Path, requested: Sequence[str], sheet: str | None = None, keep_column: ColumnFilter | None = None
) -> InputTable:
    """Read one sheet of a workbook as a table of string columns.

    Args:
        path: The workbook.
        requested: Column names and patterns, which identify the sheet and its header row.
        sheet: The sheet's name, in any case. By default, the visible sheet with the most `requested` names.
        keep_column: Selects the columns to build; see `build_table`.

    Raises:
        InputError: The workbook is damaged or empty, `sheet` does not exist, or several sheets match equally.
    """
    data = read_bytes(path)
    try:
        workbook = fastexcel.read_excel(data)
        sheet_names = [name for name in workbook.sheet_names if sheet is None or name.casefold() == sheet.casefold()]
        if sheet is not None and not sheet_names:
            raise InputError(
                f"{path} has no sheet {quote_value(sheet)}. Its sheets are {format_list(workbook.sheet_names)}."
            )
        loaded = (_load_sheet(path, data, workbook, name, requested, sheet is not None) for name in sheet_names)
        selected = _select_sheet(path, [candidate for candidate in loaded if candidate is not None], requested)
        # Numbers lose digits when they are read as strings, so the sheet is also read as floats.
        numbers = workbook.load_sheet(selected.name, header_row=None, dtypes="float").to_polars()
    except fastexcel.FastExcelError as error:
        raise InputError(
            f"cannot read {path} as a workbook: {escape_unprintable(str(error).splitlines()[0])}."
        ) from error
    return _extract_table(path, selected, numbers, keep_column)


def _load_sheet(
    path: Path, data: bytes, workbook: fastexcel.ExcelReader, name: str, requested: Sequence[str], allow_hidden: bool
) -> _Sheet | None:
    """Load a sheet and find its header. Return None if it is empty, or hidden without `allow_hidden`."""
    layout = read_sheet_layout(path, data, name)
    # With skip_rows=0 the leading empty rows are loaded, so row indices are those of the sheet.
    worksheet = workbook.load_sheet(name, header_row=None, skip_rows=0, dtypes="string")
    if not (worksheet.height and worksheet.width) or (worksheet.visible != "visible" and not allow_hidden):
        return None
    cells = worksheet.to_polars()
    row_offset = _find_filled_rows(cells).arg_max() or 0
    column_offset = worksheet.selected_columns[0].absolute_index
    cells = cells.slice(row_offset)
    merged_ranges = [
        CellRange(
            range(rows.start - row_offset, min(rows.stop - row_offset, cells.height)),
            range(columns.start - column_offset, min(columns.stop - column_offset, cells.width)),
        )
        for rows, columns in layout.merged_ranges
        if 0 <= rows.start - row_offset < cells.height and 0 <= columns.start - column_offset < cells.width
    ]

    # A column name that is merged vertically belongs to every row of a multi-row header.
    head = [list(row) for row in cells.head(HEADER_SEARCH_ROWS).rows()]
    for rows, columns in merged_ranges:
        for row in head[rows.start + 1 : rows.stop]:
            row[columns.start] = head[rows.start][columns.start]
    header_index = find_header_row(head, requested)
    header_ends = (rows.stop for rows, _ in merged_ranges if header_index in rows)
    header_index = min(max(header_ends, default=header_index + 1), len(head)) - 1
    totals_rows = [row_index - row_offset for row_index in layout.totals_rows]
    return _Sheet(name, cells, head[header_index], header_index, merged_ranges, totals_rows)


def _select_sheet(path: Path, sheets: Sequence[_Sheet], requested: Sequence[str]) -> _Sheet:
    if not sheets:
        raise InputError(f"{path} is empty.")
    match_counts = [count_requested_names(sheet.column_names, requested) for sheet in sheets]
    max_count = max(match_counts)
    best_sheets = [sheet for sheet, count in zip(sheets, match_counts, strict=True) if count == max_count]
    if max_count and len(best_sheets) > 1:
        raise InputError(
            f"the sheets {format_list(sheet.name for sheet in best_sheets)} of {path} each have the requested columns. "
            "Select one with --sheet NAME (in Python, sheet=)."
        )
    return best_sheets[0]


def _extract_table(path: Path, sheet: _Sheet, numbers: pl.DataFrame, keep_column: ColumnFilter | None) -> InputTable:
    """Build the table from the rows below the header, given the sheet's cells as floats in `numbers`."""
    row_indices = pl.int_range(sheet.cells.height, eager=True)
    is_data_row = (row_indices > sheet.header_index) & ~row_indices.is_in(sheet.totals_rows)
    is_data_row &= _find_filled_rows(sheet.cells)

    @cache
    def read_stored_values(index: int) -> pl.Series:
        return _restore_precision(sheet.cells.to_series(index), numbers.to_series(index).tail(sheet.cells.height))

    def read_column(index: int) -> pl.Series:
        column = read_stored_values(index)
        merged_ranges = [merged for merged in sheet.merged_ranges if index in merged.columns]
        if merged_ranges:
            # Only the top left cell of a merged range stores its value.
            values = column.to_list()
            for rows, columns in merged_ranges:
                values[rows.start : rows.stop] = [read_stored_values(columns.start)[rows.start]] * len(rows)
            column = pl.Series(values, dtype=pl.String)
        return column.filter(is_data_row)

    return build_table(path, sheet.column_names, int(is_data_row.sum()), read_column, keep_column)


def _find_filled_rows(cells: pl.DataFrame) -> pl.Series:
    """Return a mask of the rows that have a non-blank cell."""
    return cells.select(pl.any_horizontal(pl.all().str.strip_chars() != "").fill_null(False)).to_series()


def _restore_precision(strings: pl.Series, numbers: pl.Series) -> pl.Series:
    """Replace the strings that were rounded from `numbers`. Others stay, so text cells 250.10 and 250.1 differ."""
    is_rounded = strings.str.contains(r"^-?[0-9]+(\.[0-9]+)?$") & (strings.cast(pl.Float64, strict=False) != numbers)
    return numbers.cast(pl.String).zip_with(is_rounded.fill_null(False), strings)
