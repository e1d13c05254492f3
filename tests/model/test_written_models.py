import math

import pytest

from eke.engine import Server
from eke.errors import BadInput
from eke.model import read_model
from eke.model.presets import PRESETS
from eke.model.sample import sample_model
from eke.model.twin import write_twin
from eke.progress import Progress
from eke.settings import Settings

TINY = [name for name in PRESETS if name.startswith("tiny-")]
TOOL = {
    "type": "function",
    "function": {
        "name": "get_weather",
        "description": "Today's weather",
        "parameters": {"type": "object", "properties": {"city": {"type": "string"}}},
    },
}
CALL = {"name": "get_weather", "arguments": '{"city": "Oslo"}'}


@pytest.mark.parametrize("attention", ["stock", "eke"])
def test_the_sample_answers_a_question(engine, sample, attention):
    question = [{"role": "user", "content": "What is the capital of France?"}]
    with Server(engine, sample, Settings(context=512, attention=attention)) as server:
        reply = server.post(
            "/v1/chat/completions", {"messages": question, "temperature": 0, "max_tokens": 12}
        )
        assert bool(server.kernel_report().ran) == (attention == "eke")
    assert reply["choices"][0]["message"]["content"].startswith("The capital of France is Paris")


def test_a_damaged_sample_is_written_again(sample, home):
    damaged = home / "models" / sample.path.name
    damaged.parent.mkdir()
    damaged.write_bytes(b"GGUF")
    assert read_model(sample_model()).identity == sample.identity


@pytest.mark.parametrize(
    "preset", [TINY[0], *(pytest.param(p, marks=pytest.mark.small_vocabulary) for p in TINY[1:])]
)
def test_a_twin_writes_plain_text_for_as_long_as_asked(engine, twin, preset):
    with Server(engine, twin(preset), Settings(context=512)) as server:
        reply = server.post("/completion", {"prompt": "Hello", "n_predict": 200, "seed": 1})
    assert reply["tokens_predicted"] == 200
    assert len(reply["content"]) >= 200
    assert reply["content"].isascii()


def test_a_twin_renders_tools_and_their_calls(engine, tiny):
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Weather?"},
        {"role": "assistant", "tool_calls": [{"id": "1", "type": "function", "function": CALL}]},
        {"role": "tool", "tool_call_id": "1", "content": "Sleet"},
    ]
    with Server(engine, tiny, Settings(context=1024)) as server:
        first, second = (
            server.post("/apply-template", {"messages": messages[:n], "tools": [TOOL]})["prompt"]
            for n in (2, 4)
        )
        request = {"messages": messages, "tools": [TOOL], "max_tokens": 5}
        assert server.post("/v1/chat/completions", request)["usage"]["completion_tokens"] == 5
    assert "Be brief." in first
    assert "Today's weather" in first
    assert second.startswith(first)
    assert "Oslo" in second
    assert "Sleet" in second


@pytest.mark.slow
def test_the_qwen3_twin_has_the_real_shape_and_runs(packaged, tmp_path):
    model = read_model(write_twin("qwen3-0.6b", tmp_path / "qwen.gguf"))
    shapes = {tensor.name: tensor.shape for tensor in model.tensors}
    assert model.layers == 28
    assert shapes["blk.27.attn_q.weight"] == (1024, 16 * 128)
    assert shapes["blk.27.attn_k.weight"] == (1024, 8 * 128)
    assert shapes["blk.27.ffn_up.weight"] == (1024, 3072)
    assert sum(map(math.prod, shapes.values())) == 596_049_920
    with Server(packaged, model, Settings(context=256)) as server:
        reply = server.post("/completion", {"prompt": "Hello", "n_predict": 8})
    model.path.unlink()
    assert reply["tokens_predicted"] == 8
    assert reply["content"].isascii()


def test_an_interrupted_write_keeps_the_old_file(tmp_path):
    class Interrupt(Progress):
        def doing(self, text, fraction=None):
            if text.startswith("Writing") and fraction > 0.5:
                raise KeyboardInterrupt

    path = tmp_path / "twin.gguf"
    path.write_text("old")
    with pytest.raises(KeyboardInterrupt):
        write_twin("tiny-dense", path, progress=Interrupt())
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_an_unwritable_place_is_bad_input(tmp_path):
    with pytest.raises(BadInput, match="existing, writable folder"):
        write_twin("tiny-dense", tmp_path / "absent" / "twin.gguf")
