import json

import pytest

from eke.errors import BadInput
from eke.measure.cases import Case, ExpectedCall, read_checks, read_prompts

TOOL = {"type": "function", "function": {"name": "done"}}
ENTRIES = [
    {"prompt": "Is 12:30 noon, señor?", "expect": "no"},
    {"prompt": "Finish.", "tools": [TOOL], "tool_calls": ["done"]},
]
YAML = """\
- prompt: Is 12:30 noon, señor?
  expect: no
- prompt: Finish.
  tools: [{type: function, function: {name: done}}]
  tool_calls: done
"""


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("c.json", json.dumps(ENTRIES, indent=2).encode("utf-8-sig")),
        ("c.jsonl", "\r\n\r\n".join(map(json.dumps, ENTRIES)).encode()),
        ("my checks.yaml", YAML.replace("\n", "\r\n").encode("utf-16")),
        ("c.txt", YAML.encode("cp1252")),
    ],
)
def test_checks_read_the_same_in_every_form(tmp_path, name, data):
    (tmp_path / name).write_bytes(data)
    assert read_checks(tmp_path / name) == (
        Case(prompt="Is 12:30 noon, señor?", expect=["no"]),
        Case(prompt="Finish.", tools=[TOOL], tool_calls=[ExpectedCall(name="done")]),
    )


def test_any_other_text_is_one_prompt(tmp_path):
    (tmp_path / "p.md").write_bytes(b"- one\r\n- {two\r\n")
    assert read_prompts(tmp_path / "p.md") == (Case(prompt="- one\n- {two\n"),)


ALIASES = "a0: &a0 [x]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(40))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "holds 0 cases"),
        ("prompt: a", "checks nothing"),
        ("prompt: a\nexpects: b", "case 1: expects"),
        ("prompt: a\nexpect: '('", "not a regular expression"),
        ("prompt: a\nexpect:", "an empty pattern"),
        ("prompt: a\ntool_calls: x", "not among its tools"),
        ('{"prompt": "a",\n]', "line 2, is not JSON"),
        ("- {prompt: a, expect: b}\n" * 65, "Give 1 to 64"),
        (ALIASES, "too large"),
    ],
    ids=lambda value: value[:20],
)
def test_a_file_that_cannot_work_says_why(tmp_path, text, message):
    (tmp_path / "c").write_text(text)
    with pytest.raises(BadInput, match=message):
        read_checks(tmp_path / "c")
