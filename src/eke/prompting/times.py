"""Tells whether two texts first differ in a date or a time."""

import re

from eke.engine.client.prompts import common_prefix

_MONTH = (
    r"\b(?:jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?"
    r"|sep(?:t(?:ember)?)?|oct(?:ober)?|(?:nov|dec)(?:ember)?)\b\.?"
)
_DAY, _YEAR = r"\d\d?(?:st|nd|rd|th|\.)?", r"(?:,? \d{4})?"
_FORMS = (
    r"\d\d?:\d\d(?::\d\d(?:[.,]\d+)?)?(?: ?[ap]m)?|\b\d\d? ?[ap]m\b",
    r"\d{4}([-/.])\d\d?\1\d\d?|\d\d?([-/.])\d\d?\2\d{4}|\b\d\d?/\d\d?/\d\d\b",
    r"\b20\d{6}[T_-]\d{4,6}|\d{4}年\d\d?月(?:\d\d?日)?",
    r"(?:time|stamp|epoch|date|now)\W{1,4}1\d{9}[\d.]*",
    r"\b(?:mon|tues|wednes|thurs|fri|satur|sun)day",
    rf"\b(?:mon|tue|wed|thu|fri|sat|sun),? (?={_MONTH}|\d)",
    rf"\b{_DAY} {_MONTH}{_YEAR}|{_MONTH} +{_DAY}\b{_YEAR}",
)
_TIME = re.compile("|".join(_FORMS), re.IGNORECASE)
_NEAR = 48  # characters


def is_time(old: str, new: str) -> bool:
    """It is also true if one text has an extra short ending that holds a time."""
    at = common_prefix(old, new)
    spans = [
        [match.span() for match in _TIME.finditer(text, max(0, at - _NEAR), at + _NEAR)]
        for text in (old, new)
    ]
    if any(first <= at < last for found in spans for first, last in found):
        return True
    ahead = [any(first >= at for first, _ in found) for found in spans]
    small = abs(len(old) - len(new)) < 2 * _NEAR
    return small and (old.endswith(new[at:]) or new.endswith(old[at:])) and ahead[0] != ahead[1]
