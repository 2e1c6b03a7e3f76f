import pytest
from tiny_models import noise

from croq import CroqError, Question
from croq.presentation import show
from croq.splits import link_groups, plan_split


def plan(questions, calibrate=None, head="auto"):
    held = calibrate and [show(q) for q in calibrate]
    return plan_split([show(q) for q in questions], held, alpha=0.05, head=head, seed=0)


@pytest.mark.parametrize(
    ("count", "head", "sizes"),
    [
        (100, "auto", (50, 50)),
        (2500, "auto", (1500, 1000)),
        (100, "none", (0, 100)),
        (30, "auto", (11, 19)),
        (25, "auto", (0, 25)),
    ],
)
def test_the_sizes_of_a_split(count, head, sizes):
    split = plan(noise(count), head=head)
    assert (len(split.training), len(split.calibration)) == sizes


def test_a_sorted_file_is_shuffled():
    split = plan(noise(200, answer=0) + noise(200, seed=1, answer=1))
    assert 75 < sum(question.source.answer[0] for question in split.calibration) < 125


def test_repeats_and_groups_are_linked_but_a_shared_stem_is_not():
    questions = [
        Question("Book a flight", ["fly", "eat"], 0),
        Question("book a  FLIGHT", ["sleep", "fly"], 1, group="chat"),
        Question("And back", ["fly", "run"], 0, group="chat"),
        Question("Which is true?", ["p", "q"], 0),
        Question("Which is true?", ["r", "s"], 0),
        Question("Which is true?", ["s", "r"], 0),
    ]
    assert link_groups([show(q) for q in questions]).tolist() == [0, 0, 0, 1, 2, 2]


def test_repeats_stay_on_one_side_and_calibrate_once():
    split = plan(noise(60) * 3)
    calibrating = [question.text for question in split.calibration]
    assert len(calibrating) == len(set(calibrating)) == 30
    assert not set(calibrating) & {question.text for question in split.training}
    with pytest.raises(CroqError, match=r"Repeats and groups count once.*there are 10"):
        plan(noise(10) * 5)


def test_training_rows_that_are_in_the_calibration_file_are_left_out():
    questions = noise(80)
    split = plan(questions[:50], questions[40:])
    assert [question.source for question in split.training] == questions[:40]
    assert [question.source for question in split.calibration] == questions[40:]
    assert "10 training questions" in split.notes[0]


@pytest.mark.parametrize(
    ("answer", "prunes"), [(0, False), (4, False), ([0, 1], False), (None, True)]
)
def test_lopsided_answers_in_fixed_order_questions_are_noticed(answer, prunes):
    fixed = [
        Question(q.question, [*q.options, "None of the above"], q.answer)
        for q in noise(60, 5, seed=1, answer=answer)
    ]
    assert plan(noise(40) + fixed).prunes_fixed_order == prunes
