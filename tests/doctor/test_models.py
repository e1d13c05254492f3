import json
import shutil

import pytest

from eke.doctor import check_model
from eke.model import twin as twins
from eke.model.twin import write_twin
from tests.prompting.thinker import thinker

pytestmark = pytest.mark.small_vocabulary


def ids(findings):
    return [finding.id for finding in findings]


def test_damaged_files_need_no_engine(eke, tiny, tmp_path):
    data = tiny.path.read_bytes()
    for name, content, expected in [
        ("cut.gguf", data[:-1], "truncated-model"),
        ("header.gguf", data[:5000], "truncated-model"),
        ("page.gguf", b"<!DOCTYPE html>", "not-a-model"),
        ("part-00002-of-00003.gguf", data, "missing-shard"),
    ]:
        (tmp_path / name).write_bytes(content)
        (found,) = check_model(tmp_path / name)
        assert (found.id, found.severity, bool(found.advice)) == (expected, "error", True)
    done = eke("doctor", "--model", tmp_path / name, "--json")
    (found,) = json.loads(done.stdout)["findings"]
    assert (done.returncode, "00001-of-00003.gguf is missing" in found["evidence"]) == (1, True)
    assert "Check the path" in eke.error(2, "doctor", "--model", tmp_path / "absent.gguf")


def test_a_sound_model_and_an_architecture_that_the_engine_lacks(packaged, tiny, tmp_path):
    assert check_model(tiny.path, packaged.path) == []
    (path := tmp_path / "new.gguf").write_bytes(tiny.path.read_bytes().replace(b"qwen3", b"qwenZ"))
    assert ids(check_model(path, packaged.path)) == ["engine-too-old"]


@pytest.mark.native
def test_a_template_that_breaks_the_cache(build, tmp_path, monkeypatch):
    shutil.copy(thinker(tmp_path, "forgetful")[1], tmp_path / "twin_template.jinja")
    monkeypatch.setattr(twins, "files", lambda _: tmp_path)
    (found,) = check_model(write_twin("tiny-dense", tmp_path / "m.gguf"), build("new").path)
    assert (found.id, "with a remedy" in found.cost) == ("template-breaks-cache", True)
