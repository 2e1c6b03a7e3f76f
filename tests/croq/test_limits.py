"""Input past a limit is refused quickly, and in little memory."""

import json
import resource
import subprocess
import sys
import zipfile

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from croq import Croq, CroqError, read_catalogue, read_questions

ROW = {"question": "Why?", "options": ["so", "no"], "answer": "so"}
SHEET = [["question", "A", "B", "answer"], ["Why?", "so", "no", "A"]]


def huge_file(path):
    with path.open("wb") as file:
        file.truncate(2**31)


def workbook(path, **cells):
    book = openpyxl.Workbook()
    for row in SHEET:
        book.active.append(row)
    for place, value in cells.items():
        book.active[place] = value
    book.active["XFD1048576"].number_format = "0.00"
    book.save(path)


def packed(path, name="filler"):
    with (
        zipfile.ZipFile(path, "a", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
        archive.open(name, "w") as member,
    ):
        member.write(bytes(2**28 + 1))


def row_with(**fields):
    return lambda path: path.write_text(json.dumps(ROW | fields))


def nested(depth):
    return json.loads("[" * depth + "]" * depth)


@pytest.mark.parametrize(
    ("name", "write", "message"),
    [
        ("big.csv", huge_file, "1,073,741,824 bytes"),
        ("packed.xlsx", lambda path: (workbook(path), packed(path)), "bytes when unpacked"),
        ("stray.xlsx", lambda path: workbook(path, XFD900000="x"), "100,000,000 cells"),
        ("long.jsonl", row_with(question="x " * 10**7), "line 1 has more than 10,000,000 char"),
        ("deep.jsonl", row_with(note=nested(65)), "line 1 has more than 64 levels"),
        (
            "wide.jsonl",
            row_with(options=["so", *map(str, range(10**5))], answer=None),
            "100,000 options",
        ),
        (
            "tall.parquet",
            lambda path: pq.write_table(pa.table({"question": pa.nulls(10**7 + 1)}), path),
            "10,000,000 rows",
        ),
    ],
)
def test_the_refusal_is_quick_and_small(tmp_path, name, write, message):
    write(tmp_path / name)

    def cap():
        resource.setrlimit(resource.RLIMIT_DATA, (2**30, 2**30))
        resource.setrlimit(resource.RLIMIT_CPU, (15, 15))

    command = [sys.executable, "-m", "croq", "check", tmp_path / name]
    done = subprocess.run(command, preexec_fn=cap, capture_output=True, text=True, check=False)
    assert done.returncode == 1 and message in done.stderr and name in done.stderr


def test_formatted_empty_cells_cost_nothing(tmp_path):
    workbook(tmp_path / "formatted.xlsx")
    assert len(read_questions(tmp_path / "formatted.xlsx")) == 1


def test_catalogues_and_saved_files_have_limits_too(tmp_path):
    with pytest.raises(CroqError, match="100,000 options"):
        read_catalogue(list(map(str, range(10**5 + 1))))
    with pytest.raises(CroqError, match="tool 1 has more than 64 levels"):
        read_catalogue([{"name": "a", "description": "b", "parameters": nested(900)}])
    packed(tmp_path / "fit.croq", "manifest.json")
    with pytest.raises(CroqError, match=r"damaged.*unpacks"):
        Croq.load(tmp_path / "fit.croq")
