"""A table's records as a CSV file in a data URL. Numbers are unrounded, and proportions are between 0 and 1."""

import base64
import csv
import io
import re
from itertools import count

from evenhand._report.blocks import Table

_MAX_NAME_LENGTH = 60


def _format_field(value: object) -> object:
    if isinstance(value, list):
        value = ", ".join("(unknown)" if item is None else str(item) for item in value)
    # A spreadsheet would run this text as a formula.
    return f"'{value}" if isinstance(value, str) and re.match(r"\s*[=+\-@]", value) else value


def build_data_url(table: Table) -> str:
    names = dict.fromkeys(name for record in table.records for name in record)
    output = io.StringIO()
    writer = csv.writer(output)
    writer.writerow(names)
    writer.writerows([_format_field(record.get(name)) for name in names] for record in table.records)
    content = output.getvalue().encode("utf-8-sig", errors="replace")
    return f"data:text/csv;charset=utf-8;base64,{base64.b64encode(content).decode()}"


def reserve_file_name(table: Table, used_names: set[str]) -> str:
    """Return a name from the table's caption that is not in `used_names`, and add it to them."""
    stem = re.sub(r"\W+", "-", table.caption.lower())[:_MAX_NAME_LENGTH].strip("-") or "tests"
    candidates = (f"{stem}.csv" if number == 1 else f"{stem}-{number}.csv" for number in count(1))
    used_names.add(name := next(name for name in candidates if name not in used_names))
    return name
