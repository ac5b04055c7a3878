"""CSV and workbook variants that spreadsheets and other tools write."""

import contextlib
import csv
import io

import polars as pl
import pytest
import xlsxwriter
from hypothesis import given, settings
from hypothesis import strategies as st

import evenhand as eh
from evenhand._data.predictions import unwrap_predictions

ROWS = [
    ["p", "y", "región"],
    ["0.25", "1", "España"],
    ["0.5", "0", "Perú"],
    ["0.125", "0", "España"],
    ["1", "1", "Côte, d’Or"],
]


def format_csv(rows=ROWS, **dialect):
    output = io.StringIO()
    csv.writer(output, **{"lineterminator": "\n"} | dialect).writerows(rows)
    return output.getvalue()


DECIMAL_COMMA_ROWS = [[cell.replace(".", ",") for cell in row] for row in ROWS]
CSV_VARIANTS = {
    "clean": format_csv().encode(),
    "BOM": format_csv().encode("utf-8-sig"),
    "UTF-16": format_csv(delimiter="\t", lineterminator="\r\n").encode("utf-16"),
    "Windows-1252": format_csv().encode("cp1252"),
    "CR": format_csv(lineterminator="\r").encode(),
    "all quoted": format_csv(quoting=csv.QUOTE_ALL).encode(),
    "semicolons and decimal commas": format_csv(DECIMAL_COMMA_ROWS, delimiter=";").encode(),
    "quoted decimal commas": format_csv(DECIMAL_COMMA_ROWS).encode(),
    "title": ("Model scores, p and y\n\n" + format_csv()).encode(),
    "padded title": format_csv([["Scores", "", ""], ["", "", ""], *DECIMAL_COMMA_ROWS], delimiter=";").encode(),
    "sep line": ("sep=;\n" + format_csv(delimiter=";")).encode(),
    "empty rows": format_csv([[], ROWS[0], [], ROWS[1], ["", "", ""], *ROWS[2:], [" "]]).encode(),
    "spaces and case": format_csv(
        [[" P", "Y ", " REGIÓN "], *([f" {cell} " for cell in row] for row in ROWS[1:])]
    ).encode(),
    "index": format_csv([[i or "", *row] for i, row in enumerate(ROWS)]).encode(),
    "TRUE and FALSE": format_csv([[p, {"1": "TRUE", "0": "FALSE"}.get(y, y), g] for p, y, g in ROWS]).encode(),
    "trailing separator": format_csv([ROWS[0], *([*row, ""] for row in ROWS[1:])]).encode(),
    "line break in a cell": format_csv([[*row, "one, two\nthree"] for row in ROWS]).encode(),
    "stray quote": format_csv([[*row, "x"] for row in ROWS]).replace(",x\n0.5", ",5'10\"\n0.5").encode(),
    "repeated name, agreeing": format_csv([[*row, row[0]] for row in ROWS]).encode(),
    "repeated name, unused": format_csv([[*row, i or "x", i * 2 or "x"] for i, row in enumerate(ROWS)]).encode(),
}


def read_content(directory, content, name="t.csv", **options):
    (directory / name).write_bytes(content)
    return eh.read_predictions(directory / name, **{"scores": "p", "label": "y", "groups": "región"} | options)


def assert_expected_rows(predictions):
    assert predictions.scores.ravel().tolist() == [0.25, 0.5, 0.125, 1]
    assert predictions.labels.to_list() == [1, 0, 0, 1]
    assert predictions.groups["región"].str.strip_chars().to_list() == [row[2] for row in ROWS[1:]]


@pytest.mark.parametrize("name", CSV_VARIANTS)
def test_csv_variant_equals_the_clean_file(tmp_path, name):
    assert_expected_rows(read_content(tmp_path, CSV_VARIANTS[name]))


def build_workbook(*sheets):
    output = io.BytesIO()
    with xlsxwriter.Workbook(output, {"strings_to_numbers": True}) as workbook:
        for rows in sheets:
            sheet = workbook.add_worksheet()
            for index, cells in enumerate(rows):
                sheet.write_row(index + 1, 1, cells)
    return output.getvalue()


def test_workbook_cover_sheet_and_title_are_skipped(tmp_path):
    assert_expected_rows(
        read_content(tmp_path, build_workbook([["Notes"]], [["Scores"], [], *ROWS[:2], [], *ROWS[2:]]), "t.xlsx")
    )


def test_workbook_numbers_keep_full_precision(tmp_path):
    predictions = read_content(
        tmp_path, build_workbook([ROWS[0], [1.234567890123e-15, 1, "a"], [0.1234567890123, 0, "a"]]), "t.xlsx"
    )
    assert predictions.scores.ravel().tolist() == [1.234567890123e-15, 0.1234567890123]


@pytest.mark.parametrize("weights", [("1,250.5", "2"), ("1.250,5", "2"), ("1 250,5", "2,0")])
@pytest.mark.parametrize("separator", ",;")
def test_unambiguous_thousands_separators_are_parsed(tmp_path, weights, separator):
    content = format_csv([["p", "w"], ["1", weights[0]], ["0", weights[1]]], delimiter=separator).encode()
    assert unwrap_predictions(
        read_content(tmp_path, content, label=None, groups=None, weight="w")
    ).rows.weights.tolist() == [
        1250.5,
        2,
    ]


def test_commas_in_group_names_are_kept(tmp_path):
    predictions = read_content(tmp_path, 'p,y,región\n1,1,"1,0"\n1,0,"1,2"\n0,1,\n'.encode())
    assert predictions.groups["región"].to_list() == ["1,0", "1,2", None]


def test_na_is_a_missing_label_but_a_valid_group(tmp_path):
    predictions = read_content(tmp_path, "p,y,región\n0.1,NA,NA\n0.2,1,EU\n".encode())
    assert (predictions.labels.to_list(), predictions.groups["región"].to_list()) == ([None, 1], ["NA", "EU"])


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (b"", {}, "empty"),
        (format_csv(ROWS[:1]).encode(), {}, "no rows"),
        (format_csv([[*row, i or "p"] for i, row in enumerate(ROWS)]).encode(), {}, '2 columns named "p"'),
        ((format_csv() + "0.5,1,Korea, South\n").encode(), {}, "row 5 .* 4 cells"),
        ((format_csv() + ",,Total\n").encode(), {}, "row 5"),
        ((format_csv() + "85%,1,x\n").encode(), {}, "percentages"),
        (format_csv().replace("0.5,0,", '0.5,0,"').encode(), {}, "quote opens in row 2"),
        ('p,y,región,note\n0.1,1,a,"\n0.2,0,b,x\n0.3,1,a,"\n'.encode(), {}, "quote opens in row 1"),
        ('p,y,región,note\n0.1,1,a,"urgent\n0.2,0,b,x\n'.encode(), {}, "quote opens in row 1"),
        (b'p\n0.1\n""\n0.2\n', {"label": None, "groups": None}, "row 2"),
        ('p,y,región,w\n0.5,1,a,"1,250"\n'.encode(), {"weight": "w"}, "thousands"),
        ("p;y;región;w\n0,5;1;a;1.250\n0,2;0;a;900\n".encode(), {"weight": "w"}, "thousands"),
        (build_workbook(ROWS, ROWS), {"name": "t.xlsx"}, "--sheet"),
        (b"not a table", {"name": "t.parquet"}, "cannot read"),
        (b"not a table", {"name": "t.xlsx"}, "cannot read"),
        (b"not a table", {"name": "t.csv.gz"}, "cannot read"),
        (b'{"p": 1}\n{"p": ', {"name": "t.jsonl"}, "line 2"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_ambiguous_or_damaged_file_raises_with_its_cause(tmp_path, content, options, message):
    with pytest.raises(eh.InputError, match=message):
        read_content(tmp_path, content, **options)


def serialize_table(method):
    output = io.BytesIO()
    getattr(pl.read_csv(CSV_VARIANTS["clean"]), method)(output)
    return output.getvalue()


VALID_FILES = {
    "t.csv": CSV_VARIANTS["clean"],
    "t.jsonl": serialize_table("write_ndjson"),
    "t.parquet": serialize_table("write_parquet"),
    "t.xlsx": build_workbook(ROWS),
}
EDITS = st.tuples(
    st.floats(0, 1),
    st.integers(0, 12),
    st.binary(max_size=4) | st.sampled_from([b",", b'"', b"\n", b";", b"nan", b"1e999", b"[]"]),
)


@settings(max_examples=300)
@given(st.sampled_from(["t.csv", "t.csv", *VALID_FILES]), st.lists(EDITS, min_size=1, max_size=3))
@pytest.mark.slow
def test_damaged_table_gives_a_result_or_an_input_error(tmp_path, name, changes):
    content = VALID_FILES[name]
    for position, removed_count, inserted_bytes in changes:
        index = int(position * len(content))
        content = content[:index] + inserted_bytes + content[index + removed_count :]
    with contextlib.suppress(eh.InputError):
        assert eh.audit(read_content(tmp_path, content, name)).meta["rows"] > 0
