"""An Excel workbook gives the prompts of the CSV file that it could be saved as."""

import datetime
import re
import zipfile

import openpyxl
import pytest

from async_rlhf.errors import DataError

PAIRS = [('a café, "or" not?', "007"), ("two\nlines", "1.50"), ("NA", "null")]
TABLE = [("prompt", "answer"), *PAIRS]


@pytest.fixture
def save(tmp_path):
    """`save(Sheet1=rows)` writes a workbook. A cell may be a list of its value and its number format."""

    def run(name="a.xlsx", hidden=(), **sheets):
        book = openpyxl.Workbook()
        book.remove(book.active)
        for title, rows in sheets.items():
            sheet = book.create_sheet(title)
            sheet.sheet_state = "hidden" if title in hidden else "visible"
            for number, row in enumerate(rows, 1):
                for column, value in enumerate(row, 1):
                    cell = sheet.cell(number, column, value[0] if isinstance(value, list) else value)
                    if isinstance(value, list):
                        cell.number_format = value[1]
        book.save(tmp_path / name)
        return tmp_path / name

    return run


def edit_sheet(path, pattern, replacement):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    sheet = "xl/worksheets/sheet1.xml"
    members[sheet], count = re.subn(pattern, replacement, members[sheet])
    assert count
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return path


def pairs(prompts):
    return [(prompt.text, prompt.label) for prompt in prompts]


SAME = {
    "clean": {"Sheet1": TABLE},
    "title": {"Sheet1": [("Prompt",), (), *TABLE]},
    "offset": {"Sheet1": [(), *((None, *row) for row in TABLE)]},
    "gaps": {"Sheet1": [*TABLE[:2], (), ([None, "0.00"],), *TABLE[2:]]},
    "a remark in the margin": {"Sheet1": [*TABLE[:3], (*TABLE[3], None, "check this")]},
    "other sheets": {"Notes": [("Written by Ann",)], "Data": TABLE, "Empty": []},
    "a hidden sheet": {"Old": TABLE[:2], "Data": TABLE, "hidden": ["Old"]},
    "splits": {"Test": TABLE[:2], "Train": TABLE},
    "a Windows line end": {"Sheet1": [*TABLE[:2], ("two_x000D_\nlines", "1.50"), TABLE[3]]},
}


@pytest.mark.parametrize("form", SAME)
def test_saved_forms_give_the_same_prompts(form, load, save):
    assert pairs(load(save(**SAME[form]), label_key="answer")) == PAIRS


def test_a_wrong_dimension_loses_no_rows(load, save):
    path = edit_sheet(save(Sheet1=TABLE), rb'dimension ref="[^"]*"', b'dimension ref="A1"')
    assert pairs(load(path, label_key="answer")) == PAIRS


def test_cells_become_text(load, save, caplog):
    cells = [42, 0.1 + 0.2, [7, "000"], True, 12345678901234, [0.07, "0%"], [1, "0%"], [5, '0"%"']]
    cells.append([datetime.datetime(2025, 1, 2), "yyyy-mm-dd"])
    prompts = load(save(Sheet1=[("input", "y"), *((cell, cell) for cell in cells)]), label_key="y")
    assert pairs(prompts) == [
        (text, text) for text in ("42", "0.3", "007", "TRUE", "12345678901234", "7%", "100%", "5", "2025-01-02")
    ]
    assert not caplog.text


@pytest.mark.parametrize(
    ("cell", "cause"),
    [
        ([datetime.datetime(2025, 1, 2), "d-mmm"], "holds the date or time 2025-01-02.*Format the column as text"),
        (datetime.time(3, 4), "holds the date or time 03:04"),
        ("#N/A", "holds the error #N/A"),
        ("=1+1", "has no result"),
    ],
)
@pytest.mark.parametrize("column", ["Input", "Y"])
def test_a_cell_whose_text_is_unknown_is_refused(column, cell, cause, load, save):
    row = (cell, "1") if column == "Input" else ("b", cell)
    with pytest.raises(DataError, match=f"sheet 'Sheet1', row 3: .*column '{column}' {cause}"):
        load(save(Sheet1=[("Input", "Y"), ("a", [None, "0.0"]), row]), label_key="y")


def test_a_date_beside_the_task_is_read(load, save):
    [prompt] = load(save(Sheet1=[("input", "added"), ("a", [datetime.datetime(2025, 1, 2), "d-mmm"])]))
    assert prompt.columns == {"input": "a", "added": "2025-01-02"}


def test_a_merged_cell_belongs_to_each_of_its_rows(load, save):
    path = save(Sheet1=[("input", "y"), ("a", "yes"), ("b",), ("c", "1"), (None, "2"), ("d",), ("tall", "3"), ()])
    book = openpyxl.load_workbook(path)
    for cells in ("B2:B3", "A4:A5", "A7:A8", "B7:B8"):
        book.active.merge_cells(cells)
    book.save(path)
    expected = [("a", "yes"), ("b", "yes"), ("c", "1"), ("c", "2"), ("d", ""), ("tall", "3")]
    assert pairs(load(path, label_key="y")) == expected


def test_a_formula_gives_its_result(load, save):
    path = edit_sheet(save(Sheet1=[("input", "y"), ("a", "=1+1")]), rb"<v ?/>|<v></v>", b"<v>2</v>")
    assert pairs(load(path, label_key="y")) == [("a", "2")]


def test_the_split_chooses_among_sheets(load, save, caplog):
    path = save(Easy=TABLE[:2], Hard=TABLE)
    assert len(load(path, prompt_split="hard")) == 3
    assert not caplog.text
    with pytest.raises(DataError, match=r"splits are 'Easy', 'Hard'\. Choose one with --data.prompt_split"):
        load(path)
    assert len(load(save(Easy=TABLE), prompt_split="test")) == 3
    assert "a file has no splits, so --data.prompt_split 'test'" in caplog.text
    with pytest.raises(DataError, match=r"no split 'test'\. Its splits are 'Train'"):
        load(save(Train=TABLE), prompt_split="test")


def test_errors_name_the_sheet_and_the_cause(load, save, write):
    with pytest.raises(DataError, match=r"sheet 'S', row 1: there is no column 'input'.*key 'Question'"):
        load(save(S=[("id", "Question"), (1, "a")]))
    with pytest.raises(DataError, match="sheet 'S', row 5: 'Total' could be a prompt"):
        load(save(S=[*TABLE, ("Total", 8.5)]))
    with pytest.raises(DataError, match="holds no prompts"):
        load(save(S=[]))
    with pytest.raises(DataError, match="at most 1,048,576 rows"):
        load(edit_sheet(save(S=[("input",), ("a",)]), rb'row r="2"', b'row r="9999999999"'))
    with pytest.raises(DataError, match=r"cut\.xlsx is damaged"):
        load(write("cut.xlsx", save(S=TABLE).read_bytes()[:-100]))


def test_a_workbook_beside_other_files_is_not_passed_over(load, save, write, tmp_path):
    save("train.xlsx", Sheet1=TABLE)
    assert len(load(tmp_path)) == 3
    write("train.csv", "input\na")
    with pytest.raises(DataError, match=r"'train.csv', 'train.xlsx', which may be copies"):
        load(tmp_path)
    (tmp_path / "train.xlsx").unlink()
    save("train-more.xlsx", Sheet1=TABLE)
    with pytest.raises(DataError, match=r"'train-more.xlsx', 'train.csv', which may be copies"):
        load(tmp_path)
