"""Twins made from a header."""

import subprocess
from dataclasses import replace

import gguf
import numpy as np
import pytest

from eke.engine import Server
from eke.errors import BadInput
from eke.model import read_model, types
from eke.model.noise import Noise, can_fill
from eke.model.presets import PRESETS
from eke.model.twin import write_random, write_twin
from eke.model.vocabulary import sample_vocabulary
from eke.progress import QUIET
from eke.settings import Settings

DECODABLE = [
    n for n, t in types.BY_NUMBER.items() if can_fill(n) and t.name not in ("i32", "q1_0", "q2_0")
]


def table(model):
    return sorted((t.name, t.shape, t.type, t.size) for t in model.tensors)


def test_type_sizes_are_the_gguf_packages():
    theirs = {int(t): (t.name.lower(), *sizes) for t, sizes in gguf.GGML_QUANT_SIZES.items()}
    assert theirs.items() <= types.BY_NUMBER.items()


@pytest.mark.parametrize("kind", DECODABLE, ids=lambda kind: types.BY_NUMBER[kind].name)
def test_noise_of_every_type_is_finite_centred_and_of_the_right_size(kind):
    rows = np.concatenate(list(Noise(0).rows(kind, 64, 1024, spread=0.03)))
    values = gguf.quants.dequantize(rows, gguf.GGMLQuantizationType(kind))
    assert values.shape == (64, 1024)
    assert 0.015 < values.std() < 0.045
    assert abs(values.mean()) < 0.006


def test_the_twin_of_a_split_quantised_model_has_its_tensors_and_runs(packaged, tmp_path):
    # Rows of 96 values cannot hold K types, so llama-quantize mixes in older ones.
    preset = replace(PRESETS["tiny-dense"], width=96)
    write_random(tmp_path / "m", "narrow", preset, sample_vocabulary(QUIET))
    quantise = [packaged.path / "llama-quantize", "--allow-requantize", tmp_path / "m"]
    subprocess.run([*quantise, tmp_path / "q", "Q4_K_M"], check=True, capture_output=True)
    split = [packaged.path / "llama-gguf-split", "--split-max-tensors", "30"]
    subprocess.run([*split, tmp_path / "q", tmp_path / "s"], check=True, capture_output=True)
    real = read_model(tmp_path / "q")
    twin = read_model(write_twin(tmp_path / "s-00002-of-00002.gguf", tmp_path / "twin.gguf"))
    assert (table(twin), twin.metadata) == (table(real), real.metadata)
    assert len({t.type for t in twin.tensors}) >= 4
    assert twin.identity != real.identity
    with Server(packaged, twin, Settings(context=512)) as server:
        reply = server.complete(server.tokenize("Hello there"), 24, ignore_eos=False)
    assert (reply.generated, reply.document["content"].isascii()) == (24, True)


@pytest.mark.parametrize("name", ["small-gemma", "small-qwen-mtp"])
def test_twins_of_other_architectures_have_finite_logits(packaged, shape, name):
    with Server(packaged, shape(name), Settings(context=512)) as server:
        reply = server.complete(server.tokenize("Hello " * 20), 8, n_probs=2)
    chances = [step["logprob"] for step in reply.document["completion_probabilities"]]
    assert len(chances) == 8
    assert all(-30 < chance <= 0 for chance in chances)


def test_a_twin_from_the_hub_is_the_twin_of_the_file(tiny, stand_in, tmp_path):
    stand_in.files = {"m-Q8_0.gguf": tiny.path}
    remote = write_twin("hf:owner/repo", tmp_path / "a.gguf")
    assert stand_in.sent < tiny.weights_bytes
    assert remote.read_bytes() == write_twin(tiny.path, tmp_path / "b.gguf").read_bytes()


def test_a_twin_never_replaces_its_model(tiny):
    with pytest.raises(BadInput, match="is the model itself"):
        write_twin(tiny.path, tiny.path)
