"""Text decoding, separator and header detection, and the table builder that the file readers share."""

import codecs
import gzip
import json
import re
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from pathlib import Path

import polars as pl

from evenhand._io.table import InputTable, list_candidate_names, matches_pattern
from evenhand._utils.exceptions import InputError
from evenhand._utils.serialization import read_bytes

# Takes a column's name as `InputTable.names` has it, and returns whether the column is used.
type ColumnFilter = Callable[[str], bool]

HEADER_SEARCH_ROWS = 40
_HEADER_SEARCH_BYTES = 2_000_000
_DECODING_ERROR_HANDLER = "evenhand.windows-1252"
_UTF8_SEQUENCE_START = re.compile(rb"[\xc2-\xf4][\x80-\xbf]")
# Not Western European text: four consecutive non-ASCII letters, or one of the symbols ³ ¹ ¿ inside a word.
_INVALID_WINDOWS_1252 = re.compile(rb"[\xb0-\xff](?:[\xb0-\xff]{3}|(?<=[a-z\xe0-\xff][\xb3\xb9\xbf])[a-z])")
# In order of precedence. A one-column file gets the first, so commas and pipes stay inside its values.
_SEPARATORS = ("\t", ";", ",", "|")
# R's write.table quotes every column name, and separates the names with spaces.
_SPACE_SEPARATED_HEADER = re.compile(r'"[^"\n]*"( "[^"\n]*")+[ \t]*$', re.MULTILINE)


def build_table(
    path: Path,
    names: Sequence[str | None],
    row_count: int,
    read_column: Callable[[int], pl.Series],
    keep_column: ColumnFilter | None,
) -> InputTable:
    """Build a table that has every name in `names`, calling `read_column(index)` only for the used columns.

    A column that `keep_column` rejects is a placeholder of dtype `pl.Null`, so that errors can still list its name.
    """
    columns = [pl.repeat(None, row_count, eager=True)] * len(names)
    for index in find_used_columns(path, names, keep_column):
        columns[index] = read_column(index)
    return InputTable.from_frame(
        path, names, pl.DataFrame({str(index): column for index, column in enumerate(columns)})
    )


def find_used_columns(path: Path, names: Sequence[str | None], keep_column: ColumnFilter | None) -> list[int]:
    """Return the indices of the columns whose normalized names `keep_column` accepts."""
    if keep_column is None:
        return list(range(len(names)))
    header = InputTable.from_frame(path, names, pl.DataFrame(schema=[str(index) for index in range(len(names))]))
    return [index for index, name in enumerate(header.names) if keep_column(name)]


def _decode_as_windows_1252(error: UnicodeError) -> tuple[str, int]:
    """A codec error handler that decodes invalid UTF-8 as Windows-1252, up to the next UTF-8 sequence."""
    if not isinstance(error, UnicodeDecodeError) or error.encoding != "utf-8":
        raise error
    next_sequence = _UTF8_SEQUENCE_START.search(error.object, error.end)
    end = next_sequence.start() if next_sequence else len(error.object)
    if _INVALID_WINDOWS_1252.search(error.object, error.start, end + 3):
        raise error
    return error.object[error.start : end].decode("cp1252"), end


codecs.register_error(_DECODING_ERROR_HANDLER, _decode_as_windows_1252)


def convert_to_utf8(path: Path, data: bytes) -> bytes:
    """Convert Unicode or Windows-1252 text to UTF-8 with LF line endings and no byte order marks."""
    message = f"{path} is not text in UTF-8, UTF-16 or Windows-1252. Save it as CSV in UTF-8, or as Parquet."
    if not data.isascii() or b"\0" in data:
        try:
            # Despite its module, `detect_encoding` only distinguishes UTF-8, UTF-16 and UTF-32, by the first 4 bytes.
            data = data.decode(json.detect_encoding(data), _DECODING_ERROR_HANDLER).replace("\ufeff", "").encode()
        except UnicodeDecodeError as error:
            raise InputError(message) from error
        if b"\0" in data:
            raise InputError(message)
    return data.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in data else data


def read_utf8(path: Path) -> bytes:
    """Read a text file, which may be gzipped, and apply `convert_to_utf8`."""
    data = read_bytes(path)
    return convert_to_utf8(path, gzip.decompress(data) if path.suffix.lower() == ".gz" else data)


def build_quoted_field_pattern(separator: str) -> str:
    """Return a regex for the quoted start of a field. Its groups are the content, and the closing quote if any."""
    padding = "" if separator == " " else " *+"
    return rf'{padding}"((?:[^"]++|"")*+)("?)'


def _parse_rows(text: str, separator: str) -> Iterator[tuple[list[str], int]]:
    """Yield each row's fields and the offset of the next row, treating stray quotes as a spreadsheet does.

    `csv.reader` is not used because its limit on field length can only be raised for the whole process.
    """
    pattern = rf"(?:{build_quoted_field_pattern(separator)})?([^{separator}\n]*+)([{separator}\n]?)"
    fields = []
    for match in re.finditer(pattern, text):
        quoted_content, _, unquoted_content, terminator = match.groups("")
        fields.append(quoted_content.replace('""', '"') + unquoted_content)
        if terminator != separator:
            yield fields, match.end()
            fields = []
            if match.end() == len(text):
                return


def count_requested_names(cells: Sequence[str | None], requested: Sequence[str]) -> int:
    """Count the option values in `requested` that match at least one of `cells`."""
    names = [cell for cell in cells if cell]
    return sum(
        any(matches_pattern(name, pattern) for pattern in list_candidate_names(value) for name in names)
        for value in requested
    )


def find_header_row(rows: Sequence[Sequence[str | None]], requested: Sequence[str]) -> int:
    """Return the index of the row with the most `requested` names.

    Ties go to the first row that has at most one non-empty cell fewer than the widest row.
    """
    filled_rows = [[cell for cell in row if cell and cell.strip()] for row in rows]
    max_width = max(map(len, filled_rows))
    min_width = max(max_width - 1, min(max_width, 2))
    if len(filled_rows[0]) >= min_width and count_requested_names(filled_rows[0], requested) == len(requested):
        return 0
    ranks = [(count_requested_names(row, requested), len(row) >= min_width) for row in filled_rows]
    return ranks.index(max(ranks))


def detect_header(data: bytes, requested: Sequence[str]) -> tuple[list[str], str, int]:
    """Detect the header and the separator of delimited UTF-8 text.

    The separator is the one whose header has the most `requested` names, then the most rows of the header's width.

    Returns:
        The column names, the separator, and the number of lines before the first data row.
    """
    head = data[:_HEADER_SEARCH_BYTES].decode(errors="ignore")
    sample = head.lstrip("\n")
    candidates = []
    for separator in (" ",) if _SPACE_SEPARATED_HEADER.match(sample) else _SEPARATORS:
        rows, end_offsets = zip(*islice(_parse_rows(sample, separator), HEADER_SEARCH_ROWS), strict=True)
        header_index = find_header_row(rows, requested)
        names, body_offset = rows[header_index], end_offsets[header_index]
        data_rows = [row for row in rows[header_index + 1 :] if row != [""]]
        if _has_row_names(data_rows, len(names), separator, starts_with_quote=sample.startswith('"', body_offset)):
            names = ["", *names]
        consistent_row_count = sum(len(row) == len(names) > 1 for row in data_rows)
        rank = (count_requested_names(names, requested), consistent_row_count, len(names))
        line_count = len(head) - len(sample) + sample.count("\n", 0, body_offset - 1) + 1
        candidates.append((rank, (names, separator, line_count)))
    return max(candidates, key=lambda candidate: candidate[0])[1]


def _has_row_names(rows: Sequence[Sequence[str]], width: int, separator: str, *, starts_with_quote: bool) -> bool:
    """Return whether `rows` start with R's row names, a column that the header of `width` names omits.

    Unquoted decimal commas also add a field to each row, so with a comma separator only 1, 2, 3... qualify.
    """
    first_fields = [row[0] for row in rows]
    has_extra_field = {len(row) for row in rows} == {width + 1} and any(row[-1] for row in rows)
    if not has_extra_field or len(set(first_fields)) < len(first_fields):
        return False
    if starts_with_quote:
        return True
    if separator == ",":
        return len(rows) > 2 and first_fields == [str(number) for number in range(1, len(rows) + 1)]
    return all(map(str.isdigit, first_fields))
