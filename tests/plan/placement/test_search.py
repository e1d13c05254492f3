"""Placement on described cards, with the shapes of real models."""

from dataclasses import fields, replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from eke.engine.binary.capabilities import Capabilities
from eke.errors import BadInput
from eke.hardware.sizes import GIB, MIB
from eke.model import read_model
from eke.plan import plan, survey
from eke.plan.placement.constraints import cpu_fallback, refusal
from eke.settings import Settings
from tests.engine import architectures
from tests.plan import shapes

NEW = Capabilities(lean=True, mixes_cache_types=True, skips_shared_layers=True, expert_cache=True)
Q8 = {"cache_k": "q8_0", "cache_v": "q8_0"}


def on(*cards, ram=32, capabilities=None):
    return replace(
        survey(cards=cards, ram_bytes=ram * GIB), capabilities=capabilities or Capabilities()
    )


def ids(things):
    return [thing.id for thing in things]


class TestFieldReports:
    @pytest.mark.parametrize("capabilities", [Capabilities(), NEW])
    def test_gtx_970_flash_attention_saves_and_a_quantised_cache_does_not(
        self, shape, capabilities
    ):
        model, rig = shape("gemma-e2b", "q4_0"), on("GTX 970", capabilities=capabilities)
        made = plan(model, Settings(context=16384), rig)
        assert made.fits
        assert made.usages[0].device.total - made.usages[0].free <= 3.5 * GIB
        assert 0 < made.savings["q8_0"] < 30 * MIB < 100 * MIB < made.savings["flash_attn"]
        long = plan(model, Settings(context=65536), rig)
        assert (long.fits, long.settings.gpu_layers) == (True, 36)
        assert made.usages[0].free - long.usages[0].free < 400 * MIB
        assert long.ceiling.full > 47  # the fastest that was measured

    def test_gtx_1060_takes_the_attention_and_ram_the_experts(self, shape):
        made = plan(shape("qwen-35b-moe"), Settings(context=8192), on("GTX 1060 6GB"))
        gpu, ram = made.usages
        assert (made.fits, made.settings.gpu_layers) == (True, 41)
        assert 28 <= made.settings.n_cpu_moe < 40
        assert ram.need.kv == 0 < gpu.need.kv
        one_more = replace(made.settings, n_cpu_moe=made.settings.n_cpu_moe - 1)
        assert not plan(made.inputs.model, one_more, made.inputs.rig).fits
        assert made.ceiling.empty > 8.1

    def test_2080_ti_holds_128k_and_not_256k(self, shape):
        model, rig = shape("qwen-27b"), on("2080 Ti:22G")
        stable = plan(model, Settings(context=131072, **Q8), rig)
        assert (stable.fits, stable.settings.gpu_layers) == (True, 65)
        assert 131072 <= stable.max_context < 262144
        assert stable.usages[0].need.scratch >= 512 * MIB
        assert stable.usages[0].checkpoints == 0 < stable.usages[1].checkpoints
        assert not plan(model, Settings(context=262144, gpu_layers=99, **Q8), rig).fits
        spilled = plan(model, Settings(context=262144, **Q8), rig)
        assert f"up to -c {stable.max_context}" in str(spilled.findings[-1])

    def test_a_context_that_loads_but_cannot_fill_does_not_fit(self, shape):
        rig = survey(cards=["2080 Ti:22G"], ram_bytes=32 * GIB, margins=[0])
        largest = plan(shape("qwen-27b"), Settings(gpu_layers=99, **Q8), rig).max_context
        made = plan(shape("qwen-27b"), Settings(context=largest + 8192, gpu_layers=99, **Q8), rig)
        gpu = made.usages[0]
        assert (made.fits, gpu.free + gpu.need.scratch > 170 * MIB) == (False, True)

    def test_two_2080_tis_hold_256k_with_mtp(self, shape):
        mtp = Settings(context=262144, extra=("--spec-type", "draft-mtp"), **Q8)
        made = plan(shape("qwen-27b-mtp"), mtp, on("2080 Ti:22G", "2080 Ti:22G", capabilities=NEW))
        assert (made.fits, made.settings.gpu_layers) == (True, 66)

    def test_a_q4_draft_cache_takes_more_than_an_f16_one(self, shape):
        def used(kind):
            words = ("--spec-type", "draft-mtp", "-ctkd", kind, "-ctvd", kind)
            given = Settings(context=65536, gpu_layers=99, extra=words)
            return (
                plan(shape("qwen-27b-mtp"), given, on("2080 Ti:22G", capabilities=NEW))
                .usages[0]
                .used
            )

        assert used("q4_0") > used("f16")


CARDS = st.lists(st.sampled_from(["750 Ti", "970", "1060 6GB", "RX 580 8GB", "P40"]), max_size=3)
GIVEN = st.builds(
    Settings,
    context=st.sampled_from([None, 1000, 16384, 200000]),
    ubatch=st.sampled_from([None, 2048]),
    slots=st.sampled_from([1, 3]),
    kv_unified=st.booleans(),
    gpu_layers=st.sampled_from([None, None, 0, 10, 99]),
    n_cpu_moe=st.sampled_from([None, None, 5]),
    flash_attn=st.sampled_from([None, "on", "off"]),
    cache_k=st.sampled_from([None, "q8_0", "q5_1"]),
)


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(
    st.sampled_from(["llama-8b", "qwen-27b", "qwen-35b-moe", "gemma-e4b"]),
    CARDS,
    st.sampled_from([4, 16, 64]),
    st.sampled_from([Capabilities(), NEW]),
    GIVEN,
)
def test_any_plan_keeps_its_word(shape, name, cards, ram, capabilities, asked):
    model, rig = shape(name), on(*cards, ram=ram, capabilities=capabilities)
    made = plan(model, asked, rig)
    for field in fields(Settings):
        assert getattr(asked, field.name) in (None, (), getattr(made.settings, field.name))
    assert not refusal(made.inputs, made.settings)
    assert asked.flash_attn == "on" or not cpu_fallback(made.inputs, made.settings)
    assert sum(len(usage.layers) for usage in made.usages) == made.inputs.all_layers

    again = plan(model, Settings(extra=made.args), rig)
    assert [usage.need for usage in again.usages] == [usage.need for usage in made.usages]
    assert made.fits == again.fits == (made.max_context >= made.settings.context)
    assert made.fits != bool(made.ways_out)
    if made.max_context:
        assert plan(model, replace(asked, context=made.max_context), rig).fits
    for way in made.ways_out:
        if way.change.startswith("-"):
            words = (*way.change.split(), *(("-fa", "on") if "-ctv" in way.change else ()))
            changed = replace(asked, context=made.settings.context, extra=words)
            assert plan(model, changed, rig).fits == way.fits


@pytest.mark.parametrize("cards", [["RTX 3060 12GB"], ["970", "1060 6GB"], []])
def test_the_largest_context_is_the_largest(shape, cards):
    model, rig, fixed = shape("llama-8b"), on(*cards, ram=12), Settings(gpu_layers=99)
    largest = plan(model, fixed, rig).max_context
    verdicts = [plan(model, replace(fixed, context=c), rig).fits for c in (largest, largest + 256)]
    assert verdicts == [True, False]


def test_unequal_cards_share_by_what_they_hold(shape):
    made = plan(shape("qwen-27b"), Settings(context=16384), on("1080 Ti", "1060 6GB", "970"))
    counts = [len(usage.layers) for usage in made.usages]
    assert made.fits
    assert counts[0] > counts[1] > counts[2] > counts[3] == 0
    assert made.settings.tensor_split == ",".join(map(str, counts[:3]))


def test_pipelining_goes_before_any_layer_does(shape):
    rig, fixed = on("1080", "1080"), Settings(gpu_layers=99)
    largest = plan(shape("llama-8b"), fixed, rig).max_context
    short, long = (plan(shape("llama-8b"), Settings(context=c), rig) for c in (32768, largest))
    assert (short.settings.extra, long.settings.extra) == ((), ("-ot", "^$=CPU"))
    assert (long.settings.gpu_layers, ids(long.findings)) == (33, ["no-pipelining"])


def test_a_model_that_fits_the_fast_card_leaves_the_slow_one_alone(shape):
    assert plan(shape("llama-8b"), None, on("970", "RTX 3090")).settings.tensor_split == "0,33"
    by_rows = plan(shape("llama-8b"), Settings(split_mode="row"), on("P40", "P40"))
    assert by_rows.settings.tensor_split == "17,16"


def test_an_engine_with_an_expert_cache_gets_one_if_ram_holds_all_experts(shape):
    roomy, tight = (
        plan(shape("qwen-35b-moe"), None, on("1060 6GB", ram=ram, capabilities=NEW))
        for ram in (32, 18)
    )
    assert (roomy.fits, roomy.settings.n_cpu_moe) == (True, 40)
    assert roomy.settings.moe_cache_mib > 3000
    assert (tight.fits, tight.settings.moe_cache_mib) == (True, None)


def test_ways_out_come_least_harmful_first(shape):
    asked = Settings(context=65536, gpu_layers=99, n_cpu_moe=0, flash_attn="off", ubatch=1024)
    made = plan(shape("qwen-35b-moe"), asked, on("2080 Ti:22G"))
    order = ["flash-attention", "ubatch", "experts", "layers", "q8_0", "context", "q4_0"]
    assert ids(made.ways_out) == [*order, "smaller-weights"]
    assert all(way.saves_bytes >= MIB for way in made.ways_out)


def test_small_ram_caps_the_prompt_cache_and_checkpoints(shape):
    made = plan(shape("qwen-27b"), Settings(context=8192), on("RTX 3090", ram=8))
    assert made.fits
    assert (0 < made.settings.checkpoints < 32, 0 < made.settings.cache_ram < 8192) == (True, True)
    insisting = plan(made.inputs.model, Settings(context=8192, cache_ram=8192), made.inputs.rig)
    assert ids(insisting.ways_out)[0] == "prompt-cache"


@pytest.mark.parametrize(
    ("card", "asked", "chosen", "warned"),
    [
        ("1080", {"cache_k": "q8_0"}, ("on", "q8_0", "q8_0"), False),
        ("1080", {"cache_v": "q4_0"}, ("on", "q4_0", "q4_0"), False),
        ("1080", {"cache_k": "q5_1"}, ("off", "q5_1", None), False),
        ("1080", {"cache_k": "q8_0", "cache_v": "f16"}, ("off", "q8_0", "f16"), False),
        ("1080", {"cache_k": "q8_0", "cache_v": "q4_0"}, ("on", "q8_0", "q4_0"), True),
        ("RX 6600", {"cache_k": "q8_0"}, ("on", "q8_0", None), False),
    ],
)
def test_attention_is_kept_off_the_cpu_or_the_user_is_told(shape, card, asked, chosen, warned):
    made = plan(shape("llama-8b"), Settings(**asked), on(card))
    assert (made.settings.flash_attn, made.settings.cache_k, made.settings.cache_v) == chosen
    assert ("attention-on-cpu" in ids(made.findings)) == warned


def test_heads_that_cuda_or_a_cache_type_cannot_take(tmp_path):
    model = architectures.write(tmp_path / "m.gguf", "qwen3", head_size=48)
    on_cuda = plan(model, None, on("1080"))
    assert (on_cuda.settings.flash_attn, on_cuda.savings["q8_0"]) == ("off", None)
    with pytest.raises(BadInput, match="cannot hold this model's heads of 48"):
        plan(model, Settings(**Q8), on())


def test_tied_embeddings_are_copied_to_a_gpu_and_not_within_ram(shape):
    model = shape("gemma-e4b")
    table = next(t.size for t in model.tensors if t.name == "token_embd.weight")
    for rig, copied in ((on(), 0), (on("RTX 3090"), table)):
        weights = sum(usage.need.weights for usage in plan(model, None, rig).usages)
        assert weights == model.weights_bytes + copied


def test_passed_words_count(shape):
    def gpu(*words):
        given = Settings(context=8192, extra=("-ngl", "all", *words))
        return plan(shape("qwen-35b-moe"), given, on("RTX 3090")).usages[0].need

    assert gpu("-cmoe").weights == gpu("-ot", "exps=CPU").weights < gpu().weights / 10
    assert gpu("-nkvo").kv == 0 < gpu().kv == gpu("-c", "4096").kv * 2


def test_a_projector_beside_the_model_is_pointed_out_until_it_is_counted(tmp_path):
    model = shapes.sparse(tmp_path / "m.gguf", "llama-1b")
    path = shapes.projector(tmp_path / "mmproj-f32.gguf", 2048)
    without, counted = (
        plan(model, Settings(extra=words), on("1080")) for words in ((), ("--mmproj", str(path)))
    )
    assert (ids(without.findings), ids(counted.findings)) == (["projector-not-counted"], [])
    added = counted.usages[0].need.weights - without.usages[0].need.weights
    assert added == read_model(path).weights_bytes


def test_the_ceiling_is_bandwidth_over_active_bytes(shape):
    model = shape("llama-8b")
    read = sum(t.size for t in model.tensors if t.name != "token_embd.weight")
    ceiling = plan(model, Settings(context=8192), on("RTX 3090")).ceiling
    assert ceiling.empty == pytest.approx(936e9 / read)
    assert ceiling.full == pytest.approx(936e9 / (read + GIB))
    assert plan(model, None, on("Unheard-of:24G")).ceiling is None
