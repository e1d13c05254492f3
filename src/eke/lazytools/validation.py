"""Checks a call's arguments against the schema that its client gave."""

import contextlib
import itertools

from jsonschema import Draft202012Validator, validators
from referencing import Registry

_MOST, _LONGEST = 4, 200


def faults(arguments: object, schema: object) -> list[str]:
    """A schema that is itself faulty, or that refers to another document, objects to nothing."""
    if not isinstance(arguments, dict):
        return ["the arguments must be a JSON object"]
    found = []
    with contextlib.suppress(Exception):  # what a faulty schema raises has no common base
        if isinstance(schema, dict):
            kind = validators.validator_for(schema, Draft202012Validator)
            errors = kind(schema, registry=Registry()).iter_errors(arguments)  # fetches nothing
            for error in itertools.islice(errors, _MOST):
                place = ".".join(map(str, error.absolute_path))
                found.append(f"{place}: " * bool(place) + _shortened(error.message))
    return found


def _shortened(message: str) -> str:
    """It begins with the value, which may be a whole file, and ends with the rule."""
    return message if len(message) <= _LONGEST else f"{message[:40]} ... {message[-_LONGEST:]}"
