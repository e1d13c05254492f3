"""Orders tools by how well their words answer a query, with BM25."""

import functools
import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from importlib.resources import files

import snowballstemmer

from eke.chats import Document

_NAME, _PARAMETER = 3, 0.4  # a word's weight there; in the description it is 1
_SYNONYM, _CONTEXT = 0.4, 0.2  # the weights of a query's synonyms and of the user's words
_K1, _B = 1.2, 0.75  # BM25's usual parameters
_LONGEST = 4000  # characters of any one text
# In scripts without spaces, each character counts as a word.
_WORD = re.compile(r"[\u3040-\u9fff]|[^\W_\u3040-\u9fff]+")


def rank(query: str, functions: Sequence[Document], context: str = "") -> list[str]:
    """Returns the names of the tools that match, the best first. `context` is the user's text."""
    own, synonyms = _stems(query), _synonyms()
    weights = dict.fromkeys(_stems(context), _CONTEXT)
    weights |= {other: _SYNONYM for stem in own for other in sorted(synonyms.get(stem, ()))}
    weights |= dict.fromkeys(own, 1)
    counts = {function["name"]: _counts(function) for function in functions}
    lengths = {name: sum(found.values()) for name, found in counts.items()}
    usual, scores = sum(lengths.values()) / max(1, len(counts)), dict[str, float]()
    for stem, weight in weights.items():
        having = {name: found[stem] for name, found in counts.items() if stem in found}
        idf = math.log(1 + (len(counts) - len(having) + 0.5) / (len(having) + 0.5))
        for name, count in having.items():
            damping = _K1 * (1 - _B + _B * lengths[name] / usual)
            scores[name] = scores.get(name, 0) + weight * idf * count / (count + damping)
    return sorted(scores, key=lambda name: (-scores[name], name))


def _counts(function: Document) -> dict[str, float]:
    found: dict[str, float] = dict(Counter(_stems(str(function.get("description") or ""))))
    parameters = " ".join(_texts(function.get("parameters")))
    for text, weight in ((function["name"], _NAME), (parameters, _PARAMETER)):
        for stem in _stems(text):
            found[stem] = found.get(stem, 0) + weight
    return found


def _texts(schema: object) -> Iterator[str]:
    if isinstance(schema, dict):
        for key, value in schema.items():
            if key == "properties" and isinstance(value, dict):
                yield from value
            if key not in ("type", "required", "$schema", "$ref"):
                yield from _texts(value)
    elif isinstance(schema, list):
        for value in schema:
            yield from _texts(value)
    elif isinstance(schema, str):
        yield schema


def _stems(text: str) -> list[str]:
    spaced = re.sub("(?<=[a-z])(?=[A-Z])", " ", text[:_LONGEST])
    return [_stem(word[:40]) for word in _WORD.findall(spaced.lower())]


@functools.lru_cache(maxsize=1 << 14)
def _stem(word: str) -> str:
    return str(snowballstemmer.stemmer("english").stemWord(word))  # a stemmer is not thread-safe


@functools.cache
def _synonyms() -> dict[str, set[str]]:
    found: dict[str, set[str]] = {}
    for line in files(__package__).joinpath("synonyms.txt").read_text("utf-8").splitlines():
        stems = _stems(line.partition("#")[0])
        for stem in stems:
            found.setdefault(stem, set()).update(stems)
    return found
