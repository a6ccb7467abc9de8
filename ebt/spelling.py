"""Finds the word that a mistyped one was meant to be. It is only ever suggested."""

from collections.abc import Iterable

# Below this, words share little more than their letters.
MIN_LIKENESS = 0.65


def closest(word: object, known: Iterable[str]) -> str | None:
    """Case and a flag's dashes do not count. The start of only one known word stands for it."""
    from difflib import get_close_matches  # Only a mistake pays for loading it.

    typed, by_form = _bare(str(word)), {_bare(one): one for one in known}
    longer = [form for form in by_form if len(typed) > 1 and form.startswith(typed)]
    close = longer if len(longer) == 1 else get_close_matches(typed, by_form, 1, MIN_LIKENESS)
    return by_form[close[0]] if close else None


def cure(word: object, known: Iterable[str]) -> str:
    """The end of an error about a word that is none of the known ones."""
    choices = list(known)
    meant = closest(word, choices)
    return f"did you mean {meant}?" if meant else f"choose one of {', '.join(choices)}"


def _bare(word: str) -> str:
    return word.lstrip("-").lower()
