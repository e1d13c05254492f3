import io
import json
import shutil
import struct
import subprocess
import sys
from pathlib import Path

import gguf
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from eke.errors import BadInput
from eke.model import open_model, read_model
from eke.model.header import HeaderError, read_header
from eke.model.presets import PRESETS
from eke.model.twin import write_random, write_twin
from eke.model.vocabulary import byte_vocabulary


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    path = tmp_path_factory.mktemp("small") / "small.gguf"
    write_random(path, "small", PRESETS["tiny-hybrid"], byte_vocabulary())
    return path


@pytest.fixture
def shards(packaged, tiny, tmp_path):
    split = [packaged.path / "llama-gguf-split", "--split-max-tensors", "20"]
    subprocess.run([*split, tiny.path, tmp_path / "a b"], check=True, capture_output=True)
    return sorted(tmp_path.glob("*.gguf"))


def test_agrees_with_the_gguf_package(small):
    ours, theirs = read_model(small), gguf.GGUFReader(small)
    assert [(t.name, t.shape, t.type, t.size) for t in ours.tensors] == [
        (t.name, tuple(t.shape), t.tensor_type, t.n_bytes) for t in theirs.tensors
    ]
    assert {k: list(v) if isinstance(v, tuple) else v for k, v in ours.metadata.items()} == {
        name: field.contents() for name, field in theirs.fields.items() if "GGUF." not in name
    }
    assert (ours.architecture, ours.layers, ours.trained_context) == ("lfm2", 4, 32768)


def test_a_vocabulary_is_counted_and_not_kept(tiny):
    tokens = tiny.metadata["tokenizer.ggml.tokens"]
    assert len(tokens) == 49152
    assert not isinstance(tokens, tuple)


def test_a_header_is_read_from_a_pipe_too(tiny):
    with subprocess.Popen(["cat", tiny.path], stdout=subprocess.PIPE) as cat:
        assert read_header(cat.stdout).tensors == tiny.tensors


def test_any_shard_or_its_folder_opens_the_whole_model(shards, tiny):
    assert len(shards) == 3
    (shards[0].parent / "mmproj-f16.gguf").touch()
    for source in (*shards, shards[0].parent):
        model = open_model(source)
        assert model.shards == tuple(shards)
        assert {t.name for t in model.tensors} == {t.name for t in tiny.tensors}


def test_a_missing_shard_is_named(shards):
    shards[1].unlink()
    with pytest.raises(BadInput, match=r"00002-of-00003\.gguf is missing"):
        read_model(shards[0])


def test_a_shard_in_the_wrong_place_is_named(shards):
    shutil.copy(shards[1], shards[2])
    with pytest.raises(BadInput, match="does not match the other shards"):
        read_model(shards[0])


def test_a_renamed_shard_is_not_taken_for_a_model(shards):
    with pytest.raises(BadInput, match="one of 3 shards"):
        read_model(shards[0].rename(shards[0].with_name("model.gguf")))


def test_a_folder_needs_exactly_one_model(tmp_path):
    with pytest.raises(BadInput, match="holds no GGUF"):
        open_model(tmp_path)
    for name in ("a.gguf", "b.GGUF"):
        (tmp_path / name).touch()
    with pytest.raises(BadInput, match=r"2 models \(a.gguf, b.GGUF\)"):
        open_model(tmp_path)


def test_identity_follows_the_weights_and_not_the_name(tiny, tmp_path):
    assert read_model(write_twin("tiny-dense", tmp_path / "a")).identity == tiny.identity
    assert read_model(write_twin("tiny-dense", tmp_path / "b", seed=1)).identity != tiny.identity


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda data: b"", "is empty"),
        (lambda data: b"\xef\xbb\xbf<!DOCTYPE html>", "web page"),
        (lambda data: "<html>".encode("utf-16"), "web page"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\r\n", "LFS pointer"),
        (lambda data: b"PK\3\4" + data, "not a GGUF"),
        (lambda data: data[:1000], "ends inside its header"),
        (lambda data: data[:-100], "is truncated: it has"),
        (lambda data: b"GGUF\0\0\0\3" + data[8:], "big-endian"),
        (lambda data: b"GGUF\1\0\0\0" + data[8:], "version 1"),
        (lambda data: data[:8] + struct.pack("<Q", 2**60) + data[16:], "the limit is"),
        (lambda data: data[:24] + struct.pack("<Q", 2**40) + data[32:], "limit of 256 MiB"),
        (lambda data: b"GGUF" + struct.pack("<IQQ", 3, 0, 0), "names no architecture"),
    ],
)
def test_a_bad_file_gets_its_cause(small, tmp_path, spoil, cause):
    path = tmp_path / "bad.gguf"
    path.write_bytes(spoil(small.read_bytes()))
    with pytest.raises(BadInput, match=cause):
        read_model(path)


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(st.integers(0, 8000), st.integers(0, 255)), min_size=1, max_size=4))
def test_a_damaged_header_is_read_or_explained(small, damage):
    data = bytearray(small.read_bytes()[:20000])
    for place, value in damage:
        data[place] = value
    try:
        header = read_header(io.BytesIO(data))
    except HeaderError as error:
        assert ". " in str(error)
    else:
        assert len(header.tensors) == struct.unpack_from("<Q", data, 8)[0]
        assert all(end <= header.data_start for _, end in header.spans.values())


def test_fuzzed_headers_are_planned_or_refused_under_a_memory_cap(small):
    argv = [sys.executable, "-m", "tests.model.fuzz", small, "1500"]
    done = subprocess.run(argv, capture_output=True, text=True, cwd=Path(__file__).parents[2])
    assert done.returncode == 0, done.stderr
    assert min(json.loads(done.stdout)[outcome] for outcome in ("planned", "refused")) > 100


def test_a_tensor_of_an_unknown_type_is_sized_by_its_neighbour(small, tmp_path):
    tensor, data = read_model(small).tensors[0], bytearray(small.read_bytes())
    data[data.index(tensor.name.encode()) + len(tensor.name) + 4 + 2 * 8] = 200
    (tmp_path / "new.gguf").write_bytes(data)
    found = read_model(tmp_path / "new.gguf").tensors[0]
    assert (found.type, 0 <= found.size - tensor.size < 32) == (200, True)
