"""`append` takes values as people type and save them, and guesses at none."""

import pytest

pytestmark = pytest.mark.slow


def held(home):
    return [entry["value"] for entry in home.json("read", "me", "--log", "log")]


def test_a_negative_number_is_a_value_and_a_misspelt_option_is_not(homes):
    ann = homes("ann")
    for number in ("-5", "-1.5e3"):
        ann.run("append", "log", number)
    assert "No such option" in ann.fails("append", "log", "--fiel", status=2)
    assert held(ann) == [-5, -1500]


@pytest.mark.parametrize("by_pipe", [False, True])
def test_a_file_that_is_one_array_is_not_guessed_at(homes, tmp_path, by_pipe):
    ann, file = homes("ann"), tmp_path / "values.json"

    def append(text, *flags, **options):
        file.write_text(text)
        return ann.run(
            "append", "log", "--file", "-" if by_pipe else file, *flags, input=text, **options
        )

    refusal = append("[1, 2]\n", status=1).stderr
    assert "one entry or many" in refusal and "nothing was signed" in refusal
    append("[1, 2]\n", "--arrays", "items")
    append("[3, 4]\n", "--arrays", "whole")
    append("[5, 6]\n[7, 8]\n")
    assert held(ann) == [1, 2, [3, 4], [5, 6], [7, 8]]
