"""Counts calls, for the tests that pin how work grows."""


def calls_to(monkeypatch, owner, name):
    """A list that gains the arguments of each later call to that function or method."""
    calls, original = [], getattr(owner, name)

    def counted(*arguments, **keywords):
        calls.append(arguments)
        return original(*arguments, **keywords)

    monkeypatch.setattr(owner, name, counted)
    return calls
