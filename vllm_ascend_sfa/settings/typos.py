"""Telling a slip of the keyboard from a name that merely looks like another."""

from collections.abc import Iterable
from difflib import SequenceMatcher, get_close_matches

# Enough for one letter that is wrong or two that are swapped: one goes, and one comes.
_MOST_UNMATCHED_LETTERS = 2


def meant_by(given: str, known: Iterable[str]) -> str | None:
    spellings = {name.lower(): name for name in known}
    given = given.strip().lower().replace("-", "_")
    for nearest in get_close_matches(given, spellings, n=1):
        blocks = SequenceMatcher(a=given, b=nearest).get_matching_blocks()
        if len(given + nearest) - 2 * sum(each.size for each in blocks) <= _MOST_UNMATCHED_LETTERS:
            return spellings[nearest]
    return None
