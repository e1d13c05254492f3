"""The tiny models on which CPU kernels are compared."""

import gguf
import numpy as np
import pytest

from eke.engine import Server
from eke.errors import BadInput
from eke.model import read_model
from eke.model.probes import write_probe
from eke.model.types import BY_NUMBER, KERNEL_TYPES
from eke.settings import Settings


@pytest.fixture(params=["qwen35moe", "lfm2moe"])
def probe(request, tmp_path):
    write_probe(tmp_path / "probe.gguf", request.param)
    return read_model(tmp_path / "probe.gguf")


def test_experts_and_dense_matrices_each_use_every_type(probe):
    types = {t.name: BY_NUMBER[t.type].name for t in probe.tensors if t.name.startswith("blk.")}
    exact = {name for name, kind in types.items() if kind == "f32"}
    experts = {name for name in types if "_exps" in name}
    assert {types[name] for name in experts} == set(KERNEL_TYPES)
    assert {types[name] for name in types.keys() - experts - exact} == set(KERNEL_TYPES)
    assert all(kind == types[name.replace("ffn_up", "ffn_gate")] for name, kind in types.items())
    parts = ("norm", "gate_inp", "conv1d", "conv.conv")
    assert {name for name in types if any(part in name for part in parts)} <= exact
    assert probe.weights_bytes < 8 << 20


def test_no_tensor_is_constant_or_of_an_extreme_size(probe):
    for tensor in gguf.GGUFReader(probe.path).tensors:
        values = gguf.quants.dequantize(tensor.data, tensor.tensor_type)
        assert 0.01 < values.std() < 1, tensor.name
        assert values.any(axis=-1).all(), tensor.name
        if tensor.tensor_type.name == "Q4_K":
            scale, scale_of_minimums = tensor.data.reshape(-1, 144)[:, :4].view("<f2").T
            assert np.mean(scale != scale_of_minimums) > 0.9


@pytest.mark.parametrize(
    ("name", "architecture"),
    [
        ("packaged", "qwen35moe"),
        ("packaged", "lfm2moe"),
        pytest.param("old", "lfm2moe", marks=pytest.mark.slow),
        pytest.param("new", "qwen35moe", marks=pytest.mark.native),
        pytest.param("new", "lfm2moe", marks=pytest.mark.native),
    ],
)
def test_a_probe_answers_with_logits_that_depend_on_earlier_tokens(
    build, tmp_path, name, architecture
):
    write_probe(path := tmp_path / "probe.gguf", architecture)
    with Server(build(name), read_model(path), Settings(context=256)) as server:
        replies = [server.complete(server.tokenize(f"{w} there"), 4, n_probs=2) for w in "AB"]
    first, second = (
        [step["logprob"] for step in reply.document["completion_probabilities"]]
        for reply in replies
    )
    assert len(first) == len(second) == 4
    assert all(-30 < chance < 0 for chance in first + second)
    assert first[0] != second[0]


def test_a_probe_is_the_same_every_time(probe, tmp_path):
    write_probe(tmp_path / "again.gguf", probe.architecture)
    assert (tmp_path / "again.gguf").read_bytes() == probe.path.read_bytes()


def test_an_unknown_architecture_is_bad_input(tmp_path):
    with pytest.raises(BadInput, match="Choose from: qwen35moe, lfm2moe"):
        write_probe(tmp_path / "probe.gguf", "llama")
