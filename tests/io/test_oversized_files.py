"""Small files that would take unbounded memory or recursion to load."""

from pathlib import Path

import pytest
import xlsxwriter


@pytest.mark.parametrize("cell", ["Z1048576", "XFD1048576", "XFD900"])
def test_workbook_with_a_distant_stray_cell_is_rejected(cell, run):
    with xlsxwriter.Workbook("t.xlsx") as workbook:
        sheet = workbook.add_worksheet()
        sheet.write_row(0, 0, ["s", "g"])
        sheet.write_row(1, 0, [0.5, "A"])
        sheet.write(cell, "x")
    outcome = run("audit t.xlsx --scores s --by g")
    assert (outcome.code, "stray cells" in outcome.err) == (2, True)


def test_deeply_nested_config_and_oversized_array_are_rejected(run):
    Path("a.toml").write_text("by = " + "[" * 5000 + "]" * 5000)
    header = f"{{'descr': '<f8', 'fortran_order': False, 'shape': ({10**30},), }}".ljust(117) + "\n"
    Path("a.npy").write_bytes(b"\x93NUMPY\x01\x00\x76\x00" + header.encode())
    assert [run(arguments).code for arguments in ("audit --config a.toml", "audit a.npy --by g")] == [2, 2]
