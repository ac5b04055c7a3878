"""Cell values as pandas, R, spreadsheets and other tools write them."""

import io

import pandas as pd
import polars as pl
import pytest
import xlsxwriter

import evenhand as eh
from tests.helpers import generate_arrays

(SCORES,), _, GROUP = generate_arrays(200, members=1)


def read_groups(path, content):
    path.write_bytes(content)
    return eh.read_predictions(path, scores="p", groups="g").groups["g"].to_list()


@pytest.mark.parametrize("frequency", ["Y", "Q", "Q-MAR", "M", "W", "W-WED", "D"])
def test_pandas_extension_types_match_their_pandas_strings(tmp_path, frequency):
    frame = pd.DataFrame({"p": [0.2, 0.7, 0.4], "g": pd.period_range("2023-12-30", periods=3, freq=frequency)})
    frame["band"] = pd.arrays.IntervalArray.from_breaks([0, 18, 40, 65])
    frame.to_parquet(tmp_path / "t.parquet")
    frame.to_feather(tmp_path / "t.feather")
    for name in ("t.parquet", "t.feather"):
        groups = eh.read_predictions(tmp_path / name, scores="p", groups=["g", "band"]).groups
        assert groups.to_dict(as_series=False) == frame[["g", "band"]].astype(str).to_dict("list")


@pytest.mark.parametrize(
    ("groups", "encoding"),
    [(["М", "Ж"], "utf-8"), (["≥65", "<65"], "utf-8"), (["Umeå", "Malmö"], "cp1252"), (["男", "女"], "utf-16-le")],
)
def test_short_file_is_decoded(tmp_path, groups, encoding):
    assert read_groups(tmp_path / "t.csv", f"p,g\n0.2,{groups[0]}\n0.7,{groups[1]}\n".encode(encoding)) == groups


@pytest.mark.parametrize(
    "content",
    [
        '"p" "g"\n"1" 0.2 "a b"\n"2" 0.7 "c"\n',
        'p,g,note\n0.2,a b,"' + "words, and more; " * 11_000 + '"\n0.7,c,x\n',
        "p,g,note\n0.2,a b," + "a." * 90_000 + '!\n0.7,c,5"\n',
        'p, g\n0.2, "a b"\n0.7, "c"\n',
    ],
    ids=["write.table", "long quoted cell", "long cell and stray quote", "spaces before quotes"],
)
def test_r_tables_long_cells_and_padded_quotes_are_read(tmp_path, content):
    assert read_groups(tmp_path / "t.csv", content.encode()) == ["a b", "c"]


def test_unquoted_decimal_commas_are_not_mistaken_for_row_names(tmp_path):
    with pytest.raises(eh.InputError, match="3 cells under a header of 2"):
        read_groups(tmp_path / "t.csv", b"p,g\n0,2,a\n1,0,b\n")


def test_text_cells_of_a_workbook_stay_text(tmp_path):
    output = io.BytesIO()
    with xlsxwriter.Workbook(output) as workbook:
        sheet = workbook.add_worksheet()
        for index, cells in enumerate([["p", "g"], [0.2, "250.1"], [0.7, "250.10"], [0.7, "007"]]):
            sheet.write_row(index, 0, cells)
    assert read_groups(tmp_path / "t.xlsx", output.getvalue()) == ["250.1", "250.10", "007"]


@pytest.mark.parametrize(
    "cell",
    [
        "[0.25 0.75]",
        "(0.25, 0.75)",
        "c(0.25, 0.75)",
        "{0.25,0.75}",
        "[[2.5e-01 7.5e-01]]",
        "tensor([0.2500, 0.7500], device='cuda:0', grad_fn=<SoftmaxBackward0>)",
        "array([0.25, 0.75], dtype=float32)",
        "[np.float32(0.25), np.float32(0.75)]",
    ],
)
def test_printed_lists_are_parsed(cell):
    assert eh.read_predictions({"p": [cell]}, scores="p", classes=[0, 1]).scores.item() == 0.75


@pytest.mark.parametrize(
    ("name", "format_name"), [("t.sas7bdat", "SAS"), ("t.sav", "SPSS"), ("t.RDS", "R data"), ("t.zip", "zip")]
)
def test_unsupported_format_is_named(tmp_path, name, format_name):
    with pytest.raises(eh.InputError, match=format_name):
        read_groups(tmp_path / name, b"\0\1")


def test_group_column_name_may_contain_a_comma(run):
    pl.DataFrame({"p": SCORES, "age, years": GROUP}).write_csv("t.csv")
    assert run("audit t.csv --scores p --json a.json --by", ["age, years"]).code == 0
    assert eh.read_audit("a.json").meta["by"] == [["age, years"]]
