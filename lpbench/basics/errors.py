"""Errors that the user can fix."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class InputError(ValueError):
    """Bad usage or input. The message names the place, the cause and the next step."""


def unknown(what: str, given: object, known: Iterable[str]) -> InputError:
    """An error for a name that is not among `known`, with the nearest spelling."""
    names = list(known)
    nearest = difflib.get_close_matches(str(given).lower(), names, n=1)
    guess = f"did you mean {nearest[0]!r}? " if nearest else ""
    return InputError(f"unknown {what} {given!r}; {guess}(known: {', '.join(names) or 'none'})")


@contextmanager
def located(place: object) -> Iterator[None]:
    """Put `place` in front of any input error raised inside."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{place}: {error}") from None
