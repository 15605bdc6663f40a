"""Marked text, in which only a marker's own token has that marker's whole spelling.

Where other tokens spell a marker, `BREAK` stands before the last character, so that a parser does not find it there.
"""

BREAK = "\ud800"
"""No decoded text has this character, which is a lone surrogate."""


def unmarked(text: str) -> str:
    return text.replace(BREAK, "")


def broken_up(spelling: str) -> str:
    """Give a marker's spelling as it stands in marked text where it is not the marker."""
    return spelling[:-1] + BREAK + spelling[-1]
