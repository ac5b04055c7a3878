"""A result's tables as an Excel workbook."""

import io
import json
from collections.abc import Mapping
from typing import Any

import polars as pl
import xlsxwriter

from evenhand._report.blocks import Report
from evenhand._utils.exceptions import InputError

_MAX_ROWS, _MAX_TEXT_LENGTH = 1_048_575, 32_767


def build_summary_sheet(report: Report) -> pl.DataFrame:
    rows = [("result", report.headline), ("scope", report.scope), *(("warning", text) for text in report.warnings)]
    rows += [("summary", summary.text) for summary in report.summaries]
    rows += [("note", text) for text in report.notes]
    rows += [("next step", report.next_step.text)] if report.next_step else []
    return pl.DataFrame(rows, schema=["item", "text"], orient="row")


def build_workbook(tables: Mapping[str, pl.DataFrame], meta: Mapping[str, Any]) -> bytes:
    about = {
        name: value if isinstance(value, str) else json.dumps(value, ensure_ascii=False) for name, value in meta.items()
    }
    sheets = {**tables, "about": pl.DataFrame({"name": list(about), "value": list(about.values())})}
    content = io.BytesIO()
    with xlsxwriter.Workbook(content, {"in_memory": True}) as workbook:
        bold = workbook.add_format({"bold": True})
        for name, table in sheets.items():
            if len(table) > _MAX_ROWS:
                raise InputError(
                    f"the table {name} has {len(table):,} rows, which is more than a sheet holds. Use --json."
                )
            if len(table):
                _write_sheet(workbook.add_worksheet(name), table, bold)
    return content.getvalue()


def _write_sheet(sheet: Any, table: pl.DataFrame, bold: Any) -> None:
    sheet.write_row(0, 0, table.columns, bold)
    for column_index, column in enumerate(table.get_columns()):
        for row, value in enumerate(column, 1):
            if isinstance(value, str):
                # Written as a string, so that it is never interpreted as a formula or a link.
                sheet.write_string(row, column_index, value[:_MAX_TEXT_LENGTH])
            elif value is not None:
                sheet.write(row, column_index, value)
    sheet.freeze_panes(1, 0)
    sheet.autofilter(0, 0, table.height, table.width - 1)
    sheet.autofit(400)
