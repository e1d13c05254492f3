"""Public llama.cpp logs, and what follows from a header that is unusual or wrong."""

import pytest

from eke.errors import BadInput
from eke.hardware.sizes import GIB, MIB
from eke.model import read_model
from eke.plan import plan, survey
from eke.settings import Settings
from tests.plan import shapes

SMALL = {"block_count": 4, "embedding_length": 1024, "attention.head_count": 8}


@pytest.fixture
def planned(tmp_path):
    def make(architecture, keys, **settings):
        shapes.write_header(tmp_path / "m.gguf", architecture, SMALL | keys, 300)
        given = Settings(**{"context": 16384} | settings)
        return plan(read_model(tmp_path / "m.gguf"), given, survey(cards=[], ram_bytes=64 * GIB))

    return make


@pytest.mark.parametrize("cards", [[], ["RTX 3090", "GTX 1060 6GB"]])
@pytest.mark.parametrize("case", shapes.CASES)
def test_a_logged_cache_is_reproduced(tmp_path, case, cards):
    model, reported = shapes.logged(tmp_path / "m.gguf", case), shapes.CASES[case]["reported"]
    document = plan(model, shapes.logged_settings(case), survey(cards=cards)).document()
    assert document["kv_bytes"] / MIB == pytest.approx(reported["kv_mib"], abs=0.02)
    assert document["recurrent_bytes"] / MIB == pytest.approx(reported["recurrent_mib"], abs=0.02)
    assert sum(device["cache_bytes"] for device in document["devices"]) == (
        document["kv_bytes"] + document["recurrent_bytes"]
    )
    assert "no-tensors" in {finding["id"] for finding in document["findings"]}


def test_an_unknown_architecture_is_assumed_to_save_nothing(planned):
    keys = {"attention.sliding_window": 512, "attention.shared_kv_layers": 2}
    known, unknown = planned("gemma3", keys).document(), planned("novel", keys).document()
    assert unknown["kv_bytes"] == 4 * 16384 * 1024 * 2 * 2 > known["kv_bytes"]
    assert unknown["devices"][0]["compute_bytes"] > known["devices"][0]["compute_bytes"]
    assert (unknown["estimate"], known["estimate"]) == ("conservative", "modelled")
    assert "unknown-architecture" in {finding["id"] for finding in unknown["findings"]}


def test_a_window_that_the_engine_ignores_saves_nothing(planned):
    with_window = planned("phi3", {"attention.sliding_window": 512})
    assert with_window.usages[0].need.kv == planned("phi3", {}).usages[0].need.kv


def test_a_purely_recurrent_model_has_state_and_no_cache(planned):
    keys = {"ssm.conv_kernel": 4, "ssm.inner_size": 2048, "ssm.state_size": 16}
    need = planned("mamba", keys, slots=2).usages[0].need
    assert (need.kv, need.recurrent) == (0, 4 * 2 * 4 * 2048 * (3 + 16))


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"block_count": 4_000_000_000}, "block_count is 4000000000; the limit is 0 to 512"),
        ({"block_count": 0}, "states no layers"),
        ({"attention.head_count_kv": [2, 2**31 - 1]}, "head_count_kv is 2147483647"),
        ({"attention.key_length": 1.5}, "key_length is 1.5"),
        ({"nextn_predict_layers": 9}, "nextn_predict_layers is 9"),
    ],
)
def test_absurd_counts_are_refused(planned, keys, cause):
    with pytest.raises(BadInput, match=cause):
        planned("llama", keys)
