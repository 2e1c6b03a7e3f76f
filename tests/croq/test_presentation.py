import pytest
from hypothesis import given
from hypothesis import strategies as st

from croq import Question
from croq.presentation import refers_to_others, show


@given(st.permutations(["red", "green", "blue", "red ", "grey"]))
def test_the_order_in_the_file_is_never_seen_and_twins_are_one(options):
    shown = show(Question("Colour?", options, "red"))
    assert shown.options == show(Question("Colour?", ["red", "green", "blue", "grey"])).options
    assert [shown.options[index] for index in shown.right] == ["red"]
    for option, origins in zip(shown.options, shown.origins, strict=True):
        assert origins == tuple(i for i, own in enumerate(options) if own.strip() == option)


@pytest.mark.parametrize(
    "option",
    [
        "All of the above",
        "none of the above.",
        "Both A and C",
        "(a) and (b)",
        "A, B, and C",
        "Neither a nor b",
        "Both A and B are correct",
        "None of these",
        "All of the options given are correct.",
        "Both",
        "A and B but not C",
        "Same as A",
        "None of the previous answers",
        "Any 2 of the above values",
        "All of these, although heat is greatest",
        "a. and c. above",
    ],
)
def test_an_option_that_refers_to_others_fixes_the_order(option):
    shown = show(Question("Which?", ["one", "two", "three", option]))
    assert shown.fixed_order
    assert shown.options == ("one", "two", "three", option)


@pytest.mark.parametrize(
    "option",
    [
        "Vitamins A and C",
        "I and II only",
        "list_files: List all of the files in a folder",
        "A cat and a dog",
        "All above-average students pass",
        "Both parents carry the gene",
        "None",
        "a + b",
    ],
)
def test_other_options_do_not(option):
    assert not refers_to_others(option)
