"""An output never replaces a read-only file or a file of another format."""

from pathlib import Path

import polars as pl
import pytest

import evenhand as eh
from tests.helpers import generate_predictions

AUDIT = "audit rows.csv --decisions d --by g"
OUTPUT_FLAGS = ["--json", "--html", "--markdown", "--excel"]


@pytest.fixture(autouse=True)
def input_file(run):
    pl.DataFrame({"g": ["A", "B"] * 50, "d": [0, 0, 1, 1] * 25}).write_csv("rows.csv")


@pytest.mark.parametrize("flag", OUTPUT_FLAGS)
@pytest.mark.parametrize("name", ["validation.csv", "policy.json", "settings.json", "table.parquet", "config.toml"])
def test_output_does_not_replace_another_format(run, flag, name):
    if name.endswith(".parquet"):
        pl.DataFrame({"g": ["A"]}).write_parquet(name)
    else:
        texts = {"policy.json": '{"format": "evenhand.policy"}', "settings.json": "{}", "config.toml": "# by = 1\n"}
        Path(name).write_text(texts.get(name, "g,d\nA,1\n"))
    content = Path(name).read_bytes()
    assert run(AUDIT, flag, name).code == 2
    assert Path(name).read_bytes() == content


@pytest.mark.parametrize("flag", OUTPUT_FLAGS)
def test_output_replaces_an_empty_file_and_its_own_format_unless_read_only(run, flag):
    Path("out").touch()
    assert [run(AUDIT, flag, "out").code for _ in range(2)] == [0, 0]
    Path("out").chmod(0o444)
    inode = Path("out").stat().st_ino
    assert (run(AUDIT, flag, "out").code, Path("out").stat().st_ino) == (2, inode)


def test_python_writers_do_not_replace_another_format():
    pl.DataFrame({"g": ["A"]}).write_parquet("table.parquet")
    result = eh.audit(generate_predictions())
    result.write_json("audit.json")
    for write, name in [(generate_predictions().write_parquet, "table.parquet"), (result.write_html, "audit.json")]:
        content = Path(name).read_bytes()
        with pytest.raises(eh.InputError, match=name):
            write(name)
        assert Path(name).read_bytes() == content
    assert not list(Path().glob(".*.part"))
