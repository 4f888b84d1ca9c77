import datetime
import random
import zipfile

import pytest
from openpyxl import Workbook
from openpyxl.utils.datetime import CALENDAR_MAC_1904, to_excel

from preferent.data.reader import read_dataset
from preferent.data.sources.number_formats import format_number
from preferent.errors import DataError
from tests.data.rows import read_canonical_rows, save_rows

PAIR_HEADER = ["prompt", "chosen", "rejected"]
ACCOUNTING_FORMAT = '_("$"* #,##0.00_);_("$"* \\(#,##0.00\\);_("$"* "-"??_);_(@_)'


def write_workbook(path, rows, merged_ranges=(), epoch=None):
    """A tuple in `rows` is a value and its number format."""
    book = Workbook()
    book.epoch = epoch or book.epoch
    book.create_sheet("Notes", 0).append(["Read me"])
    sheet = book["Sheet"]
    for row_number, row in enumerate(rows, 1):
        for column_number, value in enumerate(row, 1):
            cell = sheet.cell(row_number, column_number)
            cell.value, cell.number_format = value if isinstance(value, tuple) else (value, "General")
    for merged_range in merged_ranges:
        sheet.merge_cells(merged_range)
    book.save(path)
    return path


@pytest.mark.parametrize(
    ("value", "format_code", "expected"),
    [
        (0.5, "0%", "50%"),
        (0.055, "0.00%", "5.50%"),
        (-4.5, '"$"0.00', "-$4.50"),
        (4.5, "£0.00", "£4.50"),
        (1234.5, "#,##0.00\\ [$€-407]", "1,234.50 €"),
        (4.5, ACCOUNTING_FORMAT, "$4.50"),
        (-4.5, ACCOUNTING_FORMAT, "$(4.50)"),
        (0, ACCOUNTING_FORMAT, "$-"),
        (-1234, "#,##0 ;[Red](#,##0)", "(1,234)"),
        (7, "000", "007"),
        (2.5, "0", "3"),
        (1.005, "0.00", "1.01"),
        (0.5, "#.0#", ".5"),
        (1_500_000, '0.0,,"M"', "1.5M"),
        (12345.678, "0.00E+00", "1.23E+04"),
        (0.00012, "0.0E+00", "1.2E-04"),
        (12, 'General" kg"', "12 kg"),
        (12345678, "000\\-00\\-0000", "012-34-5678"),
        (0.75, "# ?/?", "3/4"),
        (1.5, "#\\ ?/8", "1 4/8"),
        (25404, "d mmm yyyy", "20 Jul 1969"),
        (45296, "DD.MM.YYYY", "05.01.2024"),
        (45296, "[$-409]mmmm\\ d\\,\\ yyyy;@", "January 5, 2024"),
        (45296, "[$-407]d\\.\\ mmmm\\ yyyy", "5. Januar 2024"),
        (45296, "[$-F800]dddd\\,\\ mmmm\\ dd\\,\\ yyyy", "Friday, January 05, 2024"),
        (45296, 'yyyy"年"m"月"d"日"', "2024年1月5日"),
        (45296.5625, "m/d/yy h:mm AM/PM", "1/5/24 1:30 PM"),
        (1, "yyyy-mm-dd", "1900-01-01"),
        (0.001, "mm:ss.0", "01:26.4"),
        (1.5, "[h]:mm:ss", "36:00:00"),
        (12, "@", None),
        (5, ";;;", None),
        (5, "[<10]0.0;0", None),
        (-1, "yyyy", None),
        (1e300, "yyyy", None),
    ],
)
def test_format_number_matches_spreadsheet_display(value, format_code, expected):
    assert format_number(value, format_code) == expected


def test_date_formats_match_strftime():
    rng = random.Random(0)
    for _ in range(100):
        moment = datetime.datetime(1901, 1, 1) + datetime.timedelta(seconds=rng.randrange(2**32))
        actual = format_number(to_excel(moment), "ddd dd mmm yyyy hh:mm:ss")
        assert actual == moment.strftime("%a %d %b %Y %H:%M:%S")


def test_arbitrary_format_code_does_not_raise():
    rng = random.Random(0)
    fragments = [*'0#?.,%;/ "\\_*[]@ydmhs$-', "E+0", "[h]", "AM/PM", "[$-", "General", "[$-x]"]
    for _ in range(2000):
        format_code = "".join(rng.choices(fragments, k=rng.randrange(1, 7)))
        text = format_number(rng.choice([0, -0.5, 45296.25, 1e300, 1e-300]), format_code)
        assert text is None or text.strip(), format_code


@pytest.mark.parametrize("epoch", [None, CALENDAR_MAC_1904])
@pytest.mark.parametrize("indent", [0, 2])
def test_text_cells_are_read_as_displayed(tmp_path, epoch, indent):
    rows = [
        PAIR_HEADER,
        ["Half in percent?", (0.5, "0%"), (0.05, "0%")],
        ["Price?", (4.5, '"$"0.00'), (45, '"$"0.00')],
        ["Moon landing?", (datetime.date(1969, 7, 20), "d mmm yyyy"), ("never", "0%")],
        ["Short date?", (datetime.date(2024, 1, 5), "mm-dd-yy"), "#NAME?"],
        ["Sum A1 and A2", "=A1+A2", "=A1*A2"],
        ["=ROW()", "=1<2", "=SUM(A1:A2)"],
    ]
    rows = [[]] * indent + [[None] * indent + row for row in rows]
    data = read_dataset(write_workbook(tmp_path / "book.xlsx", rows, epoch=epoch))
    assert [example.completions for example in data] == [
        ("50%", "5%"),
        ("$4.50", "$45.00"),
        ("20 Jul 1969", "never"),
        ("2024-01-05", "#NAME?"),
        ("=A1+A2", "=A1*A2"),
        ("=1<2", "=SUM(A1:A2)"),
    ]


@pytest.mark.parametrize(("stored_value", "expected"), [("0.25", "25%"), ("0", "=1/4")])
def test_formula_uses_stored_result_unless_it_is_placeholder(tmp_path, stored_value, expected):
    original = write_workbook(tmp_path / "original.xlsx", [PAIR_HEADER, ["Q", ("=1/4", "0%"), "b"]])
    with zipfile.ZipFile(original) as source, zipfile.ZipFile(tmp_path / "book.xlsx", "w") as target:
        for name in source.namelist():
            content = source.read(name).replace(b"<v />", b"<v></v>").replace(b"<v/>", b"<v></v>")
            target.writestr(name, content.replace(b"<v></v>", f"<v>{stored_value}</v>".encode()))
    assert read_dataset(tmp_path / "book.xlsx")[0].completions == (expected, "b")


def test_number_formats_do_not_round_scores_or_change_other_columns(tmp_path):
    day = (datetime.date(2024, 1, 5), "d mmm")
    rows = [
        ["topic", "reply", "stars", "day"],
        ["Q", (0.5, "0%"), (1004.26, "#,##0.0"), day],
        ["Q", "b", (1004.34, "#,##0.0"), day],
    ]
    path = write_workbook(tmp_path / "book.xlsx", rows)
    (example,) = read_dataset(path, {"prompt": "topic", "completion": "reply", "score": "stars"})
    assert (example.completions, example.scores) == (("50%", "b"), (1004.26, 1004.34))
    assert example.extra_columns["day"] == "2024-01-05"


def test_merged_cells_give_same_rows_as_repeated_values(tmp_path):
    rng = random.Random(0)
    for trial in range(5):
        table, merged_ranges = [], ["B1:E1"]
        for group in range(4):
            first_row, size = len(table) + 3, rng.randrange(2, 5)
            merged_ranges += [f"{column}{first_row}:{column}{first_row + size - 1}" for column in "BC"]
            table += [
                {"system": f"S{group}", "prompt": f"Q{group}", "response": f"A{index}", "rating": rating}
                for index, rating in enumerate(rng.sample("12345", size))
            ]
        rows = [[None, "Prompt"], [None, *table[0]], *([None, *row.values()] for row in table)]
        path = write_workbook(tmp_path / f"{trial}.xlsx", rows, merged_ranges)
        assert read_canonical_rows(path) == read_canonical_rows(save_rows(table, tmp_path / f"{trial}.csv"))


def test_merges_do_not_create_rows_or_columns(tmp_path):
    rows = [
        ["prompt", None, "answers"],
        [None, None, "chosen", "rejected"],
        ["Section 1"],
        [(0.5, "0%"), None, "a", "b"],
        [],
        [None, None, "c", "d"],
        ["R", None, "both the same"],
    ]
    merged_ranges = ["A1:B2", "C1:D1", "A3:D3", "A4:B6", "C4:C5", "D4:D5", "A7:B7", "C7:D7"]
    data = read_dataset(write_workbook(tmp_path / "book.xlsx", rows, merged_ranges))
    assert [(example.prompt, *example.completions) for example in data] == [
        ("50%", "a", "b"),
        ("50%", "c", "d"),
    ]
    assert data.drop_counts.total() == 2


def test_uncalculated_score_is_reported(tmp_path):
    rows = [["prompt", "response", "score"], ["Q", "a", "=AVERAGE(1,2)"], ["Q", "b", 3]]
    with pytest.raises(DataError, match=r"row 2, column 'score'.*=AVERAGE"):
        read_dataset(write_workbook(tmp_path / "book.xlsx", rows))
