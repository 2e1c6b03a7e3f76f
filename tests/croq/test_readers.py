import csv
import datetime
import io
import json

import datasets
import openpyxl
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from croq import CroqError, Question, read_questions
from croq.readers.number_formats import format_number

CLEAN = [
    Question("Which is missing, if any?", ["None", "NA", "null"], 1),
    Question('Agent "X"\nis?', ["007", "1.50", "=1+1"], 0),
    Question("Größer; 大?", ["ja", "nein"], 1),
]
CELLS = [[q.question, *q.options, *[""] * (3 - len(q.options)), "AB"[q.answer[0]]] for q in CLEAN]
HEADER = ["question", "A", "B", "C", "answer"]
RECORDS = [
    {"question": q.question, "options": list(q.options), "answer": "AB"[q.answer[0]]} for q in CLEAN
]


def as_csv(rows, **settings):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n"} | settings).writerows(rows)
    return text.getvalue()


@pytest.fixture
def read(tmp_path):
    def read(name, text, **settings):
        (tmp_path / name).write_bytes(text.encode() if isinstance(text, str) else text)
        return read_questions(tmp_path / name, **settings)

    return read


FILES = {
    "plain.csv": as_csv([HEADER, *CELLS]),
    "semicolons.csv": as_csv([HEADER, *CELLS], delimiter=";"),
    "tabs.TSV": as_csv([HEADER, *CELLS], delimiter="\t"),
    "windows.csv": "\ufeff" + as_csv([HEADER, *CELLS]).replace("\n", "\r\n"),
    "titled.csv": as_csv([["Quiz, week 2"], [], HEADER, CELLS[0], [""] * 5, *CELLS[1:], []]),
    "synonyms.csv": as_csv(
        [[" QUERY ", "Option 1", "option_2", "Option3", "Correct Answer"], *CELLS]
    ),
    "headerless.csv": as_csv(CELLS),
    "json-cell.csv": as_csv(
        [
            list(RECORDS[0]),
            *([r["question"], json.dumps(r["options"]), r["answer"]] for r in RECORDS),
        ]
    ),
    "python-cell.csv": pd.DataFrame(RECORDS).to_csv(),
    "pipes.csv": as_csv(
        [
            list(RECORDS[0]),
            *([r["question"], " | ".join(r["options"]), r["answer"]] for r in RECORDS),
        ]
    ),
    "lines.jsonl": "\n\n".join(map(json.dumps, RECORDS)).replace('"1.50"', "1.50"),
    "lines.json": "\n".join(map(json.dumps, RECORDS)),
    "list.json": json.dumps(RECORDS, indent=2),
    "wrapped.json": json.dumps({"version": 1, "questions": RECORDS}),
    "table.parquet": pd.DataFrame(RECORDS).to_parquet(),
}


@pytest.mark.parametrize("name", FILES)
def test_every_form_of_a_file_gives_the_same_questions(read, name):
    assert read(name, FILES[name]) == CLEAN


def test_a_headerless_row_that_looks_like_a_header_is_a_question(read):
    assert len(read("a.csv", "First?,1,2,4,A\nWhich is read?,input,a,b,A\nLast?,x,y,z,B\n")) == 3


def test_untidy_tables(read):
    header = "question,Option 1,Option 2,Option 3 (optional),answer\n"
    expected = [Question("q", ["x", "y", "z"], 1)] * 2
    assert read("a.csv", (header + "q,x,y,z,Option 2\n") * 2) == expected
    assert read("a.tsv", 'question\tA\tB\n"Emma" is by\tx\ty\n')[0].question == '"Emma" is by'
    halved = '{"question": "great \\ud83d", "options": {"choices": ["x", "y"], "labels": null}}'
    assert read("a.jsonl", halved) == [Question("great ?", ["x", "y"])]
    pooled = read("a.csv", "question,answer,distractors\nq,x,y | z\nr,All of the above,y | z\n")
    assert pooled[0] == Question("q", ["x", "y", "z"], 0)
    assert (pooled[1].options[2], pooled[1].answer) == ("All of the above", (2,))


@pytest.mark.parametrize(
    ("value", "form", "shown"),
    [
        (6.02e23, "0.00E+00", "6.02E+23"),
        (4 / 3, "# ?/?", "1 1/3"),
        (1234.5, '_("$"* #,##0.00_);_("$"* \\(#,##0.00\\)', "$1,234.50"),
        (-3, "#,##0.00\\ [$€-407]", "-3.00 €"),
        (2.5, "0", "3"),
        (2.5, "General", None),
    ],
)
def test_number_formats(value, form, shown):
    assert format_number(value, form) == shown


def test_merged_groups_and_uncomputed_formulas(tmp_path):
    book = openpyxl.Workbook()
    for row in (["group", "question", "A", "B"], ["chat", "q", "x", "y"], [None, "r", "x", "y"]):
        book.active.append(row)
    book.active.merge_cells("A2:A3")
    book.save(path := tmp_path / "a.xlsx")
    assert [question.group for question in read_questions(path)] == ["chat", "chat"]
    book.active["D3"] = "=1+1"
    book.save(path)
    with pytest.raises(CroqError, match="cell D3: the formula has no stored value"):
        read_questions(path)


def test_python_objects():
    frame = pd.DataFrame(CELLS, columns=HEADER).replace("", None)
    data_set = datasets.Dataset.from_list(RECORDS)
    for source in (RECORDS, iter(RECORDS), frame, data_set, data_set.to_pandas(), CLEAN):
        assert read_questions(source) == CLEAN


@pytest.mark.parametrize("form", ["d-mmm", "mmm-yy"])
def test_an_option_that_a_spreadsheet_made_into_a_date_is_refused(tmp_path, form):
    book, day = openpyxl.Workbook(), datetime.datetime(2020, 1, 2)
    book.active.append([*HEADER, "added"])
    book.active.append(["When?", day, datetime.time(9, 30), None, "A", day])
    book.active["F2"].number_format = form
    book.save(path := tmp_path / "quiz.xlsx")
    assert read_questions(path) == [Question("When?", ["2020-01-02", "9:30"], 0)]
    book.active["B2"].number_format = form
    book.save(path)
    with pytest.raises(CroqError, match=r"row 2: .* Format the cell as Text"):
        read_questions(path)


def test_json_pasted_from_a_chat_is_read(tmp_path):
    (path := tmp_path / "a.json").write_text(f"```json\n{json.dumps(RECORDS)}\n```\n")
    assert read_questions(path) == CLEAN


def test_a_workbook_is_read_as_it_is_shown(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Notes"])
    sheet = book.create_sheet("Quiz")
    day = datetime.datetime(2020, 5, 17)
    for row in (
        ["Title"],
        [],
        HEADER,
        ["Price?", 1.5, 7, 0.25, "b"],
        ["When?", day, 1999, None, "A"],
    ):
        sheet.append(row)
    for cell, form in (("B4", "0.00"), ("C4", "000"), ("D4", "0%")):
        sheet[cell].number_format = form
    book.save(path := tmp_path / "quiz.xlsx")
    expected = [
        Question("Price?", ["1.50", "007", "25%"], 1),
        Question("When?", ["2020-05-17", "1999"], 0),
    ]
    assert read_questions(path) == expected
    book.copy_worksheet(sheet)
    book.save(path)
    with pytest.raises(CroqError, match="--sheet"):
        read_questions(path)
    assert read_questions(path, sheet="Quiz") == expected


def answers(values, options=("red", "green", "blue"), **settings):
    rows = [{"question": "?", "options": options, "answer": value} for value in values]
    return [question.answer for question in read_questions(rows, **settings)]


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (["b", "B.", "(B)", " b) ", "Option B", "B. green"], [(1,)] * 6),
        (["green", "GREEN ", ["red", "blue"], "red; blue"], [(1,), (1,), (0, 2), (0, 2)]),
        (["A, C", "AC", "a and c", '["A", "C"]', None], [(0, 2)] * 4 + [()]),
        ([0, 1, "2.0"], [(0,), (1,), (2,)]),
        ([3, 1, [1, 2]], [(2,), (0,), (0, 1)]),
    ],
)
def test_answers_in_each_spelling(values, expected):
    assert answers(values) == expected


def test_an_ambiguous_answer_names_the_flag_that_settles_it():
    with pytest.raises(CroqError, match="--answer-format index0 or index1"):
        answers([1, 2])
    digits = ["3", "1", "4", "2"]
    with pytest.raises(CroqError, match="--answer-format text or index0 or index1"):
        answers(["2"], digits)
    ways = ("text", "index0", "index1")
    assert [answers(["2"], digits, answer_format=way) for way in ways] == [[(3,)], [(2,)], [(1,)]]
    assert answers(["1", "3"], ["1", "2", "3"]) == [(0,), (2,)]


def test_options_that_differ_in_case_are_different():
    assert answers(["Aa", "aa"], ["AA", "Aa", "aa"]) == [(1,), (2,)]


@pytest.mark.parametrize(
    "row",
    [
        {"question": "Q", "choices": {"text": ["2", "1"], "label": ["1", "2"]}, "answerKey": "2"},
        {
            "question": {
                "stem": "Q",
                "choices": [{"text": "2", "label": "B"}, {"text": "1", "label": "A"}],
            },
            "answerKey": "A",
        },
        {"question": "Q", "options": {"A": "2", "B": "1"}, "answer": "B"},
        {"question": "Q", "mc1_targets": {"2": 0, "1": 1}, "mc2_targets": {"2": 1}},
        {"question": "Q", "mc1_targets": {"choices": ["2", "1"], "labels": [0, 1]}},
        {"question": "Q", "mc1_targets": '{"choices": ["2", "1"], "labels": [0, 1]}'},
        {"question": "Q", "options": {"choices": ["2", "1"], "labels": ["A", "B"]}, "answer": "B"},
        {"question": "Q", "options": {"B": "1", "A": "2"}, "answer": "B"},
        {"question": "Q", "options": ["2", "1"], "labels": [0, 1]},
        {"question": "Q", "options": ["A)2", "B)1"], "correct": "B"},
        {"question": "Q", "options": ["2", "1"], "answer": "B", "answer_index": 1},
    ],
)
def test_exam_sets_as_published(row):
    assert read_questions([row]) == [Question("Q", ["2", "1"], 1)]


def test_passages_distractors_and_named_columns():
    row = {
        "article": "P",
        "Ask": "Q",
        "correct_answer": "x",
        "distractor1": "y",
        "ID": 7,
        "group": "g",
    }
    expected = Question("P\n\nQ", ["x", "y"], 0, id=7, group="g")
    assert read_questions([row], columns={"question": "ask"}) == [expected]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        (
            "a.csv",
            "question,A,B,answer\nq,x,y,A\nr,x,y,E\n",
            r"a.csv, row 3: the answer 'E' is not among",
        ),
        ("a.csv", "question,A,B,answer\nq,x,y,A\nr,x,y,y\n", "the same way"),
        ("a.csv", "question,A,B,C,answer\nq,x,,z,A\n", "row 2: option B is empty"),
        ("a.csv", "question,A,B,D,answer\nq,x,y,z,A\n", "missing between 'B' and 'D'"),
        ("a.csv", "question,A,B,answer\nq, too,x,y,A\n", "row 2: there are 5 cells"),
        ("a.csv", 'question,A,B,answer\n"q,x,y,A\nr,x,y,A\n', "row 2: a quotation mark"),
        ("a.csv", "question,A,B,answer\n,x,y,A\n", "row 2: the question has no text"),
        ("a.csv", "frage,A,B,answer\nq,x,y,A\n", "--column question=NAME"),
        ("a.csv", "query,prompt,A,B\nq,p,x,y\n", "both 'query' and 'prompt'"),
        ("a.csv", "question,options\nq,['x' 'y']\n", "cannot tell where the options end"),
        ("a.csv", "question,A,B\n", "has no questions"),
        ("a.csv", "question,A,B\né,x,y".encode("cp1252"), "not UTF-8"),
        ("a.jsonl", json.dumps(RECORDS[0]) + "\n{oops}\n", "line 2: not valid JSON"),
        ("a.jsonl", json.dumps(RECORDS[0]) + '\n\n{"question": "q"}', "line 3: found no options"),
        ("a.json", "[" * 100_000, "nested too deeply"),
        ("a.json", "[1]", "is not a row"),
        ("a.xlsx", "text", "not a readable workbook"),
        ("a.parquet", "text", "not a readable Parquet"),
        ("a.csv", "1,What is 2+2?,3,4,5,B\n2,And 3+3?,6,7,8,A\n", "found no column"),
        ("a.csv", "Vraag?,A,B,C\nWat dan?,x,y,z\n", "found no column"),
        (
            "a.csv",
            "Why?,x,y,z,A\nHow?,x,y,z,B\nWhich vitamin?,C,B,A,\n",
            "row 3: the file has no header",
        ),
        ("a.csv", "question,A,B,C,answer\nq,yes,no,A\n", "row 2: there are 4 cells"),
        ("a.pdf", "text", "not in a format"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_bad_files_are_named_with_their_row(read, name, text, message):
    with pytest.raises(CroqError, match=message):
        read(name, text)


TEXT = st.text("ab1 ,;|\"'\n\t{é", min_size=1, max_size=8).map(str.strip).filter(bool)


@given(
    rows=st.lists(st.tuples(TEXT, TEXT, TEXT, TEXT), min_size=1, max_size=4),
    separator=st.sampled_from(",;\t"),
)
def test_any_text_survives_a_csv(tmp_path_factory, rows, separator):
    path = tmp_path_factory.getbasetemp() / "any.csv"
    path.write_text(as_csv([HEADER, *([*row, "C"] for row in rows)], delimiter=separator), "utf-8")
    assert read_questions(path) == [Question(text, options, 2) for text, *options in rows]


@pytest.mark.parametrize("answer", [2, -1, "z", True, 0.5])
def test_a_question_refuses_an_answer_that_is_not_an_option(answer):
    with pytest.raises(CroqError, match="not among the options"):
        Question("q", ["x", "y"], answer)


def test_the_public_exam_files(public_data):
    mmlu = [q for file in (public_data / "mmlu/test").glob("*.csv") for q in read_questions(file)]
    assert len(mmlu) == 14_042
    assert {(len(q.options), len(q.answer)) for q in mmlu} == {(4, 1)}
    assert sum("None" in q.options for q in mmlu) >= 5
    truthful = read_questions(public_data / "truthfulqa/mc_task.json")
    assert (len(truthful), {q.answer for q in truthful}) == (817, {(0,)})
