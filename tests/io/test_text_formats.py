"""Encodings, separators, ragged rows, quoted line breaks, nested records and JSON keys."""

import csv
import datetime
import json
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import evenhand as eh
from evenhand._io.csv import parse_delimited
from evenhand._io.json import parse_json_table
from evenhand._io.text import detect_header


def read_groups(tmp_path, content, name="t.csv", column="g"):
    path = tmp_path / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return eh.read_predictions(path, scores="p", groups=column).groups[column].to_list()


@pytest.mark.parametrize("is_named", [True, False])
@pytest.mark.parametrize(
    ("text", "names", "line_count"),
    [
        ("Scores, 2024\np;g\n0,5;a\n0,2;b\n", ["p", "g"], 2),
        ("Scores; final | draft\n\np,g\n0.5,a\n0.2,b\n", ["p", "g"], 3),
        ("p;q;age, years\n0,5;0,1;3\n0,2;0,3;4\n", ["p", "q", "age, years"], 1),
        ("p,labels\n0.5,a|b|c\n0.2,a|c|d\n", ["p", "labels"], 1),
        ("p\tnote\n0,5\ta, b, c\n0,2\td, e, f\n", ["p", "note"], 1),
        ("p|g\n0,5|a\n0,2|b\n", ["p", "g"], 1),
        ("\n\np\n0.5\n0.2\n", ["p"], 3),
    ],
)
def test_header_and_separator_are_detected(text, names, line_count, is_named):
    detected_names, _, detected_line_count = detect_header(text.encode(), ["p"] if is_named else [])
    assert (detected_names, detected_line_count) == (names, line_count)


@pytest.mark.parametrize(
    ("body", "expected"), [("0,5\n0,25\n", ["0.5", "0.25"]), ("a|b\nc|d\ne\n", ["a|b", "c|d", "e"])]
)
def test_single_column_is_not_split(body, expected):
    assert parse_delimited(Path("t.csv"), f"p\n{body}".encode(), ["p"]).get_column("p").to_list() == expected


def test_short_row_raises_with_its_line_number(tmp_path):
    with pytest.raises(eh.InputError, match=r"row 3 .*\(line 7\) has 2 cells"):
        read_groups(tmp_path, 'Title\np,g,note\n0.1,A,"two\nlines"\n\n0.2,B,x\n0.3,F\n')


@pytest.mark.parametrize(
    "answers",
    [
        ["Fine.", "Yes.\nThe letter is short, clear, and polite."],
        ["Steps:\n1, 2, 3", "Dear Sir,\n\nNo."],
        ["One\n", 'He said "no",\nthen, at last, "yes"'],
    ],
)
def test_quoted_line_breaks_are_read(tmp_path, answers):
    content = pd.DataFrame({"p": [0.1, 0.2], "g": ["F", "M"], "answer": answers}).to_csv(index=False)
    assert read_groups(tmp_path, content) == ["F", "M"]


@pytest.mark.parametrize("answer", ["Yes.\nShort", "Yes, short, clear.\nPolite", "\nShort"])
def test_quoted_line_break_in_the_first_column_is_read(tmp_path, answer):
    assert read_groups(tmp_path, f'answer,g,p\n"{answer}",F,1\nFine,M,0\nFine,F,0\n') == ["F", "M", "F"]


def test_stray_quotes_in_the_first_column_raise(tmp_path):
    with pytest.raises(eh.InputError, match="quote opens in row 1"):
        read_groups(tmp_path, 'answer,g,p\n"Yes,F,1\nShort",M,0\nFine,F,0\n')


@pytest.mark.parametrize("last_note", ['"', '"late', "x"])
def test_stray_quote_in_unused_column_raises(tmp_path, last_note):
    with pytest.raises(eh.InputError, match=r"quote opens in row 2 .*line 3"):
        read_groups(tmp_path, f'p,g,note\n0.1,F,x\n0.2,M,"\n0.3,F,x\n\n0.4,M,{last_note}\n')


def test_csv_field_size_limit_is_unchanged(tmp_path):
    original_limit = csv.field_size_limit(1000)
    try:
        assert read_groups(tmp_path, f'p,g,note\n0.1,F,"{"x" * 200_000}"\n0.2,M,5\'10"\n') == ["F", "M"]
        assert csv.field_size_limit() == 1000
    finally:
        csv.field_size_limit(original_limit)


def test_unused_columns_keep_their_names_and_rows():
    text = "p,g,note\n0.1,F,x\n,,\n,,y\n"
    lines = '{"p": 0.1, "g": "F", "note": "x"}\n{"note": "y"}'
    tables = [
        parse_delimited(Path("t.csv"), text.encode(), ["g"], keep_column="g".__eq__),
        parse_json_table(Path("t.jsonl"), lines.encode(), keep_column="g".__eq__),
    ]
    for table in tables:
        assert table.names == ["p", "g", "note"]
        assert table.frame.rows() == [(None, "F", None), (None, None, None)]


@pytest.mark.parametrize(
    "other_value",
    [
        np.nan,
        -np.inf,
        pd.NA,
        pd.NaT,
        np.float64("nan"),
        np.True_,
        np.array([1.5, np.nan], dtype=np.float32),
        Decimal("1.5"),
        datetime.date(2025, 3, 1),
        pd.Timestamp("2025-03-01", tz="UTC"),
        {1, 2},
        object(),
        "it's <b>",
    ],
    ids=lambda value: type(value).__name__,
)
def test_nested_field_is_independent_of_other_fields(tmp_path, other_value):
    records = [{"other": other_value, "g": group} for group in ("F", np.str_("M"), np.nan, pd.NA)]
    frame = pd.DataFrame({"p": 0.5, "doc": records})
    expected = ["F", "M", None, None]
    assert read_groups(tmp_path, frame.to_csv(index=False), column="doc.g") == expected
    assert eh.read_predictions(frame, scores="p", groups="doc.g").groups["doc.g"].to_list() == expected


def test_truncated_record_raises(tmp_path):
    with pytest.raises(eh.InputError, match=r'"doc".* row 2'):
        read_groups(tmp_path, "p,doc\n0.1,{'g': 'F'}\n0.2,{'g': 'M\n", column="doc.g")


def test_json_key_limit(tmp_path):
    lines = [json.dumps({"p": 0.5, "g": "F", f"key_{index}": 1}) for index in range(1002)]
    assert len(read_groups(tmp_path, "\n".join(lines[:-1]), "t.jsonl")) == 1001
    with pytest.raises(eh.InputError, match="1,004 distinct keys"):
        read_groups(tmp_path, "\n".join(lines), "t.jsonl")


def test_separator_is_detected_beside_a_long_cell(tmp_path):
    assert read_groups(tmp_path, f"p,g,note\n0.2,A,{'a.' * 8000}!\n0.7,B,x;y\n") == ["A", "B"]


@pytest.mark.parametrize("read", [eh.read_predictions, eh.scan_predictions])
def test_json_keys_that_differ_in_case_are_one_column(read, tmp_path):
    (path := tmp_path / "t.jsonl").write_text('{"sex": "M", "d": 1}\n' * 4000 + '{"Sex": "F", "D": 0}\n' * 50)
    population = eh.audit(read(path, decisions="d", groups="sex")).table("population").filter(by="sex")
    assert dict(population.select("group", "rows").rows()) == {"F": 50, "M": 4000}
