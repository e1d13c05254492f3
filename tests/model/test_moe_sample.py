"""The sample that is a mixture of experts."""

import json

import numpy as np
import pytest

from eke.engine import Server
from eke.model import read_model
from eke.model.checkpoint import Checkpoint
from eke.model.mixes import favoured_layers
from eke.model.types import BY_NUMBER
from eke.settings import Settings
from tests.model.granite import granite_path

# The layers to which llama-quantize gives Q6_K in a Q4_K_M model of 24.
FAVOURED = {0, 1, 2, 5, 8, 11, 14, 17, 20, 21, 22, 23}


def test_an_unknown_sample_gets_one_line(eke):
    assert "There is no sample 'huge'. Choose from: dense, moe." in eke.error(2, "sample", "huge")


def test_the_favoured_layers_are_llama_quantizes():
    assert favoured_layers(24) == FAVOURED


def test_each_experts_gate_and_up_are_separated(tmp_path):
    values = np.arange(24, dtype="<f4").reshape(2, 4, 3)
    entry = {"dtype": "BF16", "shape": values.shape, "data_offsets": [0, 2 * values.size]}
    table = json.dumps({"model.layers.0.block_sparse_moe.input_linear.weight": entry}).encode()
    path = tmp_path / "model.safetensors"
    upper_halves = values.view("<u2")[..., 1::2]
    path.write_bytes(len(table).to_bytes(8, "little") + table + upper_halves.tobytes())
    sizes = {"hidden_size": 3, "num_attention_heads": 1, "num_hidden_layers": 1}
    checkpoint = Checkpoint(path, {"model_type": "granitemoe", **sizes})
    gate, up = "blk.0.ffn_gate_exps.weight", "blk.0.ffn_up_exps.weight"
    assert checkpoint.shapes() == {gate: (2, 2, 3), up: (2, 2, 3)}
    assert np.array_equal(checkpoint.values(gate), values[:, :2])
    assert np.array_equal(checkpoint.values(up), values[:, 2:])


@pytest.mark.slow
def test_granite_has_the_types_of_q4_k_m():
    model = read_model(granite_path())
    types = {tensor.name: BY_NUMBER[tensor.type].name for tensor in model.tensors}
    finer = {f"blk.{i}.{part}.weight" for i in FAVOURED for part in ("attn_v", "ffn_down_exps")}
    assert model.architecture == "granitemoe"
    assert model.metadata["tokenizer.ggml.pre"] == "refact"
    assert {name for name, kind in types.items() if kind == "q6_k"} == finer | {"token_embd.weight"}
    assert types["blk.0.ffn_gate_exps.weight"] == types["blk.0.ffn_up_exps.weight"] == "q4_k"
    assert types["blk.0.ffn_gate_inp.weight"] == "f32"


@pytest.mark.slow
def test_granite_answers_a_question_and_stops(packaged):
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "What is the capital of France?"},
    ]
    with Server(packaged, read_model(granite_path()), Settings(context=256)) as server:
        request = {"messages": messages, "temperature": 0, "max_tokens": 24}
        (choice,) = server.post("/v1/chat/completions", request)["choices"]
    assert "Paris" in choice["message"]["content"]
    assert choice["finish_reason"] == "stop"
