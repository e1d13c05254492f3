"""Twins of a few layers of a large model."""

import math
import tracemalloc

import pytest

from eke.engine import Server
from eke.model import read_model
from eke.model.slices import SLICES
from eke.model.twin import write_twin
from eke.model.types import BY_NUMBER
from eke.progress import Progress
from eke.settings import Settings


def test_the_full_slice_has_as_many_weights_as_its_model():
    shapes = SLICES["moe-full"].preset.shapes(vocabulary=248_320)
    assert sum(map(math.prod, shapes.values())) == 34_660_610_688


@pytest.mark.parametrize(
    ("name", "usual", "finer"),
    [
        ("moe-q4km", "q4_k", "q6_k"),
        ("moe-iq4xs", "iq4_xs", "iq4_xs"),
        ("moe-q3k", "q3_k", "q3_k"),
        ("dense-q40", "q4_0", "q4_0"),
    ],
)
def test_a_slice_has_the_types_of_its_name(name, usual, finer):
    expected = {
        "token_embd": usual,
        "output": "q6_k",
        "blk.0.ffn_down_exps": usual,
        "blk.1.ffn_up_exps": usual,
        "blk.1.ffn_down_exps": finer,
        "blk.3.attn_v": finer,
    }
    mix = SLICES[name].mix
    assert {tensor: mix.matrix_type(f"{tensor}.weight") for tensor in expected} == expected


def test_a_slice_is_written_without_holding_a_whole_tensor(tmp_path):
    class StopAfterSomeExperts(Progress):
        def doing(self, text, fraction=None):
            if text.startswith("Writing") and fraction > 0.05:
                raise KeyboardInterrupt

    tracemalloc.start()
    try:
        with pytest.raises(KeyboardInterrupt):
            write_twin("moe-q4km", tmp_path / "moe.gguf", progress=StopAfterSomeExperts())
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 100 << 20  # one tensor of experts takes 144 MiB
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
@pytest.mark.parametrize("name", ["dense-q4km", "moe-q3k"])
def test_a_slice_writes_plain_text(packaged, tmp_path, name):
    model = read_model(write_twin(name, tmp_path / "slice.gguf"))
    with Server(packaged, model, Settings(context=256)) as server:
        reply = server.post("/completion", {"prompt": "Hello", "n_predict": 4})
    model.path.unlink()
    assert len({BY_NUMBER[tensor.type].name for tensor in model.tensors}) == 3
    assert (reply["tokens_predicted"], reply["content"].isascii()) == (4, True)
