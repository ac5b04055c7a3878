"""Merged cells, totals rows and sheet selection."""

import zipfile

import pandas as pd
import pytest
import xlsxwriter

import evenhand as eh
from evenhand._io.excel import read_workbook

ROWS = [("F", "1", "0.25"), ("F", "2", "0.5"), ("M", "3", "0.75"), ("M", "4", "1")]
FRAME = pd.DataFrame(ROWS, columns=["g", "id", "p"]).astype({"id": int, "p": float})


def read_rows(path, **options):
    return read_workbook(path, ["g", "p"], **options).frame.rows()


@pytest.mark.parametrize("engine", ["xlsxwriter", "openpyxl"])
@pytest.mark.parametrize(("startrow", "startcol"), [(0, 0), (50, 27)])
def test_merged_cells_are_filled(tmp_path, engine, startrow, startcol):
    FRAME.set_index(["g", "id"]).to_excel(tmp_path / "t.xlsx", engine=engine, startrow=startrow, startcol=startcol)
    assert read_rows(tmp_path / "t.xlsx") == ROWS


def test_merged_title_and_header_are_not_data(tmp_path):
    with xlsxwriter.Workbook(tmp_path / "t.xlsx") as workbook:
        sheet = workbook.add_worksheet()
        for reference, value in [("A1:C2", "Title"), ("A3:A4", "g"), ("B3:B4", "p"), ("C3:C4", "q"), ("B5:C5", 0.5)]:
            sheet.merge_range(reference, value)
        sheet.write("A5", "F")
        sheet.write_row("B6", [0.25, 1])
    assert read_rows(tmp_path / "t.xlsx") == [("F", "0.5", "0.5"), (None, "0.25", "1")]


def test_merged_cells_are_filled_in_ods(tmp_path):
    def format_cell(value, attributes=""):
        return f'<table:table-cell office:value-type="string" {attributes}><text:p>{value}</text:p></table:table-cell>'

    rows = [
        format_cell("g") + format_cell("p"),
        format_cell("F", 'table:number-rows-spanned="2"') + format_cell("0.25"),
        "<table:covered-table-cell/>" + format_cell("0.5"),
    ]
    indent = '<table:table-cell table:number-columns-repeated="2"/>'
    body = f'<table:table-row table:number-rows-repeated="3">{indent}</table:table-row>'
    body += "".join(f"<table:table-row>{indent}{row}</table:table-row>" for row in rows)
    namespaces = " ".join(
        f'xmlns:{name}="urn:oasis:names:tc:opendocument:xmlns:{name}:1.0"' for name in ("office", "table", "text")
    )
    with zipfile.ZipFile(tmp_path / "t.ods", "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest/>")
        table = f'<table:table table:name="data">{body}</table:table>'
        archive.writestr("content.xml", f"<office:document-content {namespaces}>{table}</office:document-content>")
    assert read_rows(tmp_path / "t.ods") == [("F", "0.25"), ("F", "0.5")]


@pytest.mark.parametrize("has_totals", [True, False])
def test_table_totals_row_is_dropped(tmp_path, has_totals):
    columns = [{"header": "g", "total_string": "Total"}, {"header": "id"}, {"header": "p", "total_function": "average"}]
    if not has_totals:
        columns = [{"header": name} for name in FRAME]
    with xlsxwriter.Workbook(tmp_path / "t.xlsx") as workbook:
        workbook.add_worksheet("notes").write("A1", "Notes")
        options = {"data": FRAME.to_numpy().tolist(), "columns": columns, "total_row": has_totals}
        workbook.add_worksheet("data").add_table(2, 1, 6 + has_totals, 3, options)
    assert read_rows(tmp_path / "t.xlsx") == ROWS


def test_formula_totals_row_is_dropped_but_running_totals_are_kept(tmp_path):
    with pd.ExcelWriter(tmp_path / "t.xlsx", engine="xlsxwriter") as writer:
        FRAME.to_excel(writer, sheet_name="data", index=False)
        sheet = writer.sheets["data"]
        sheet.write_formula("B5", "=COUNT(C2:C5)", None, 4)
        sheet.write("A6", "Total")
        sheet.write_formula("C6", "=AVERAGE(C2:C5)", None, 0.625)
    assert read_rows(tmp_path / "t.xlsx") == ROWS


def test_sheet_selection(tmp_path):
    path = tmp_path / "t.xlsx"
    with pd.ExcelWriter(path) as writer:
        FRAME[:2].to_excel(writer, sheet_name="first", index=False)
        FRAME[2:].rename(columns={"id": "key"}).to_excel(writer, sheet_name="R&D", index=False)
    assert read_rows(path, sheet="r&d") == ROWS[2:]
    assert read_workbook(path, ["g", "key"]).frame.rows() == ROWS[2:]
    assert read_rows(path, sheet="first", keep_column="g".__eq__) == [("F", None, None)] * 2
    for sheet in (None, "third"):
        with pytest.raises(eh.InputError, match=r'"first".*"R&D"'):
            read_rows(path, sheet=sheet)
