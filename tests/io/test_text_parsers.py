"""The delimiter bitmaps, numeric columns and polars' JSON Lines reader, against plain Python."""

import json
from itertools import accumulate
from pathlib import Path

import numpy as np
import pytest

import evenhand as eh
from evenhand._io import delimiters, json_lines


def test_delimiters_match_a_bytewise_scan(monkeypatch):
    monkeypatch.setattr(delimiters, "_CHUNK_BYTES", 128)
    rng = np.random.default_rng(0)
    fields = ["", "a", '"a,b"', '"a\nb"', '"a""b"', f'"{"," * 130}"']
    text = "".join(",".join(rng.choice(fields, 3)) + "\n" for _ in range(200))
    is_quoted = [count % 2 for count in accumulate(character == '"' for character in text)]

    def find_offsets(character, quoted):
        return [offset for offset, pair in enumerate(zip(text, is_quoted, strict=True)) if pair == (character, quoted)]

    actual = delimiters.find_delimiters(f'header"\n{text}'.encode(), ",", 8)
    assert actual.has_standard_quotes
    assert not actual.has_unclosed_quote
    assert actual.unquoted_newlines.tolist() == find_offsets("\n", 0)
    assert actual.quoted_newlines.tolist() == find_offsets("\n", 1)
    assert delimiters.list_set_bits(actual.unquoted_separators).tolist() == find_offsets(",", 0)
    counts = delimiters.count_set_bits_before(actual.unquoted_separators, actual.unquoted_newlines)
    assert counts.tolist() == list(range(2, 401, 2))


@pytest.mark.parametrize("prefix_length", [61, 62, 63, 64])
@pytest.mark.parametrize("field", ['5"x"', '"x"5'])
def test_misplaced_quote_is_detected_at_a_word_boundary(prefix_length, field):
    data = f"{'a' * (prefix_length - 1)},{field}\n".encode()
    assert not delimiters.find_delimiters(data, ",").has_standard_quotes


def test_header_with_a_zlib_signature_is_text(tmp_path):
    (path := tmp_path / "t.csv").write_text("x^2,p\n4,0.25\n9,0.5\n")
    assert eh.read_predictions(path, scores="p").scores.ravel().tolist() == [0.25, 0.5]


def test_score_column_that_is_also_a_group_keeps_its_spelling(tmp_path):
    (path := tmp_path / "t.csv").write_text("p\n0.10\n0.50\n")
    assert eh.read_predictions(path, scores="p", groups="p").groups["p"].to_list() == ["0.10", "0.50"]


@pytest.fixture
def read_lines(tmp_path, monkeypatch):
    monkeypatch.setattr(json_lines, "_MIN_BYTES", 0)

    def read_with_second_line(line):
        (path := tmp_path / "t.jsonl").write_text(f'{{"p1": 0.25, "g": "a", "note": 1}}\n\n{line}\n')
        return eh.read_predictions(path, scores="p*", groups="g")

    return read_with_second_line


def test_uniform_lines_are_parsed_by_polars(monkeypatch):
    monkeypatch.setattr(json_lines, "_MIN_BYTES", 0)
    records = [
        {"p": 1, "q": [0.5, 0.5], "región": "é😀", "note": {"a": ['"}', {"b": None}]}},
        {"p": 1e-7, "q": [1, 0], "región": 7, "note": None},
    ]
    data = "\n\n".join(map(json.dumps, records)).encode()
    table = json_lines.parse_uniform_lines(Path("t.jsonl"), data, (), "note".__ne__, {"p", "q"}.__contains__)
    assert table.frame.rows() == [(1, "[0.5, 0.5]", "é😀", None), (1e-7, "[1, 0]", "7", None)]


@pytest.mark.parametrize(
    ("line", "expected_group"),
    [
        ('{"p1": 0.5, "g": 1.10, "note": 1}', "1.10"),
        ('{"p1": 0.5, "g": 1e-07, "note": 1}', "1e-07"),
        ('{"p1": 0.5, "g": "a", "g": "b", "note": 1}', "b"),
        ('{"p1": 0.5, "g": NaN, "note": NaN}', None),
        ('{"p1": "0.5", "g": true, "note": 1}', "true"),
        ('{"g": "b", "p1": 0.5}', "b"),
    ],
)
def test_irregular_line_is_read(read_lines, line, expected_group):
    predictions = read_lines(line)
    assert predictions.scores.ravel().tolist() == [0.25, 0.5]
    assert predictions.groups["g"].to_list() == ["a", expected_group]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"p1": 0.5, "g": "b", "note": 1, "p2": 0.5}', "row 1"),
        ('{"p1": 0.5, "g": "b", "note": [1,, 2]}', "line 3"),
        ('{"p1": 0.5, "g": "b", "note": nope}', "line 3"),
        ('{"p1": 0.5.1, "g": "b", "note": 1}', "line 3"),
        ('{"p1": 0.5, "g": "\\ud83d", "note": 1}', "surrogate"),
        ("[0.5]", "row 2"),
    ],
)
def test_invalid_line_raises(read_lines, line, message):
    with pytest.raises(eh.InputError, match=message):
        read_lines(line)
