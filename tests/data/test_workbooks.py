"""Workbooks that no spreadsheet program would write."""

import zipfile

import openpyxl
import pytest

import rljax


def test_a_row_number_beyond_excels_is_refused_without_counting_up_to_it(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["prompt"])
    book.active.append(["Hello"])
    book.save(tmp_path / "whole.xlsx")
    with zipfile.ZipFile(tmp_path / "whole.xlsx") as whole, zipfile.ZipFile(tmp_path / "damaged.xlsx", "w") as damaged:
        for name in whole.namelist():
            damaged.writestr(name, whole.read(name).replace(b'<row r="2"', b'<row r="3333333333"'))
    with pytest.raises(rljax.UsageError, match="row number beyond"):
        rljax.data.read(tmp_path / "damaged.xlsx")
