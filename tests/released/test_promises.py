"""What a release offered keeps working, and what it stored still opens.

43fd373.tar.xz is `git archive 43fd373:src eke`, so that these tests need no git history.
"""

import ast
import collections
import importlib
import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

import eke
from eke.compat import RENAMED
from eke.engine.binary.capabilities import Capabilities
from eke.plan import survey
from eke.store import History
from tests.released import names, surface
from tests.released.tour import Tour
from tests.serve.served import reused


def test_names_parameters_and_flags():
    paths = [line.split()[1] for line in surface.recorded("python")]
    facts = {fact for path in paths for fact in names.python_facts(path)} | {*names.flag_facts()}
    assert len(paths) > 80
    assert sorted(surface.recorded("python", "member", "parameter", "flag") - facts) == []


@pytest.mark.parametrize("name", RENAMED)
def test_a_moved_module_has_its_renamed_names(name):
    module, row = importlib.import_module(name), RENAMED[name]
    for place in row.get("in", ()):
        importlib.import_module(f"eke.{name.split('.')[1]}.{place}")
    for old in row.keys() - {"in"}:
        assert getattr(module, old) is getattr(module, row[old])
    assert not hasattr(module, "never_released")


def test_a_renamed_field_is_taken_and_given_by_its_old_name():
    rig, lean = survey(cards=[]), Capabilities(lean=True)
    changed = replace(rig, habits=lean)
    assert changed.capabilities == changed.habits == lean != rig.habits


def test_no_two_classes_share_a_name():
    trees = (ast.parse(path.read_bytes()) for path in Path(eke.__file__).parent.rglob("*.py"))
    own = ({n.name for n in ast.walk(tree) if isinstance(n, ast.ClassDef)} for tree in trees)
    counts = collections.Counter(name for names in own for name in names)
    assert [name for name, count in counts.items() if count > 1] == []


def differences(old, new, path=""):
    """Yields the places where `new` lacks or has changed something in `old`."""
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old:
            yield from differences(old[key], new.get(key, "(missing)"), f"{path}.{key}")
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        for pair in zip(old, new, strict=True):
            yield from differences(*pair, f"{path}[]")
    elif old != new:
        yield path, old, new


@pytest.mark.small_vocabulary
@pytest.mark.fresh_notes
def test_a_whole_home_of_the_first_release(eke, packaged, tiny, home, tmp_path, monkeypatch):
    shutil.unpack_archive(Path(__file__).with_name("43fd373.tar.xz"), tmp_path / "old")
    tour = Tour(eke.in_new_interpreter, packaged, tiny.path, tmp_path)
    with monkeypatch.context() as patch:
        patch.setenv("PYTHONPATH", surface.as_python_path(tmp_path / "old"))
        tour.store()
        before = tour.read()
    notes = [json.loads(path.read_bytes()) for path in (home / "cache" / "engines").iterdir()]
    assert {note["version"] for note in notes} == {3}, "the first release should have run"
    logs = [*home.glob("crashes/*"), *home.glob("logs/serve-*/*.jsonl")]
    written = {path: path.read_bytes() for path in logs}
    assert len(written) == 3

    tour.eke, tour.documents = eke, {}
    assert list(differences(before, tour.read())) == []
    tour.go_on()
    assert tour.documents["serve"]["source"] == "the profile of run 2"
    assert (reused(tour.reply) > 0.99, tour.record["source"]) == (True, "disk")
    assert "rain forecast" in json.dumps(tour.request["messages"]), "the hidden turn is lost"
    assert eke.json("history")["runs"][0]["resumes"] == 3
    with History() as history:
        assert not history.trials(4)[0].fill, "the saved cache should have been restored"
    assert all(path.read_bytes().startswith(data) for path, data in written.items())

    tour.run_the_rest()
    missing = surface.recorded("json", "route", "metric") - set(surface.tour_facts(tour))
    assert sorted(missing) == []
