"""Checks a call's arguments against the schema that its client gave."""

import contextlib
import itertools
from collections.abc import Iterator
from fractions import Fraction
from typing import Any

import regex
from jsonschema import Draft202012Validator, ValidationError, validators
from referencing import Registry

_MAX_ERRORS, _LONGEST = 4, 200


def faults(arguments: object, schema: object) -> list[str]:
    """Lists what is wrong. It stops at a schema that is faulty, slow or in another document."""
    if not isinstance(arguments, dict):
        return ["the arguments must be a JSON object"]
    found = []
    with contextlib.suppress(Exception):  # what a faulty schema raises has no common base
        if isinstance(schema, dict):
            plain: Any = validators.validator_for(schema, Draft202012Validator)
            own = {"pattern": _pattern, "multipleOf": _multiple_of}
            kind = validators.extend(plain, own)  # type: ignore[no-untyped-call]
            errors = kind(schema, registry=Registry()).iter_errors(arguments)  # fetches nothing
            for error in itertools.islice(filter(_is_real, errors), _MAX_ERRORS):
                place = ".".join(map(str, error.absolute_path))
                found.append(f"{place}: " * bool(place) + _shortened(error.message))
    return found


def _pattern(_: object, pattern: str, value: object, __: object) -> Iterator[ValidationError]:
    """Uses `regex` for its timeout. `re` would block the whole gateway while it backtracks."""
    if isinstance(value, str) and not regex.search(pattern, value, timeout=0.2, concurrent=True):
        yield ValidationError(f"{value!r} does not match {pattern!r}")


def _multiple_of(_: object, step: float, value: object, __: object) -> Iterator[ValidationError]:
    """Compares the numbers as decimals, so that 20.7 is a multiple of 0.1."""
    if type(value) in (int, float) and Fraction(str(value)) % Fraction(str(step)):
        yield ValidationError(f"{value} is not a multiple of {step}")


def _is_real(error: Any) -> bool:
    """OpenAPI's `nullable` is not JSON Schema, but tools use it."""
    nullable = isinstance(error.schema, dict) and error.schema.get("nullable") is True
    return not (nullable and error.instance is None)


def _shortened(message: str) -> str:
    """Cuts the middle. A message begins with the value, which may be a whole file."""
    message = regex.sub("^None ", "null ", message)
    return message if len(message) <= _LONGEST else f"{message[:40]} ... {message[-_LONGEST:]}"
