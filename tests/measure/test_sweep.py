from dataclasses import replace

import pytest

from eke.engine import Server
from eke.errors import BadInput
from eke.measure import Workload
from eke.measure.requests import CountMismatch, extend
from eke.measure.sweep import sweep
from eke.settings import Settings

pytestmark = pytest.mark.small_vocabulary


@pytest.mark.parametrize("preset", ["tiny-dense", "tiny-swa", "tiny-hybrid", "tiny-moe"])
def test_every_row_is_measured_at_its_depth(engine, twin, preset, monkeypatch):
    replies, complete = [], Server.complete

    def spy(*args, **options):
        replies.append(complete(*args, **options))
        return replies[-1]

    monkeypatch.setattr(Server, "complete", spy)
    result = sweep(engine, twin(preset), Settings(context=768, ubatch=128), repeats=2)
    assert result.settings.attention == "eke"
    assert [row.mean.workload for row in result.rows] == [
        Workload(depth, 128, 32) for depth in range(0, 768, 128)
    ]
    prefills = {(r.cached, r.prompted, r.prompt_seconds) for r in replies}
    decodes = {(r.cached, r.generated, r.generate_seconds) for r in replies}
    for row in result.rows:
        assert len(row.samples) == 2
        for sample in row.samples:
            assert (sample.workload.depth, 128, sample.t_pp) in prefills
            assert (sample.workload.depth, 33, sample.t_tg) in decodes


def test_a_window_is_survived_when_decode_outruns_it(engine, twin):
    result = sweep(
        engine, twin("tiny-swa"), Settings(context=512, ubatch=64), generate=300, repeats=1
    )
    assert len(result.rows) == 8


def test_a_reply_with_other_counts_is_not_a_measurement(packaged, tiny):
    with Server(packaged, tiny, Settings(context=256)) as server:
        with pytest.raises(CountMismatch, match=r"\(0, 20, 1\) tokens where \(10, 10, 1\)"):
            extend(server, range(100, 120), 10, 0, 60)
        with pytest.raises(CountMismatch):
            extend(server, range(100, 120), 0, 300, 60)


def test_a_declined_model_is_reported_as_stock(packaged, declined):
    settings = Settings(context=64, ubatch=64, attention="eke")
    result = sweep(packaged, declined, settings, repeats=1)
    assert result.settings.attention == "stock"
    assert "head size" in result.findings[0].evidence


def test_the_row_that_would_fill_the_trained_context_is_left_out(packaged, tiny):
    short = replace(tiny, metadata={**tiny.metadata, "qwen3.context_length": 256})
    result = sweep(packaged, short, Settings(ubatch=128), repeats=1)
    assert len(result.rows) == 1
    assert result.findings[0].id == "sweep-shortened"


@pytest.mark.parametrize(
    ("settings", "options", "message"),
    [
        (Settings(context=100), {}, "holds no row"),
        (Settings(context=1 << 20), {}, "trained for 32768"),
        (Settings(batch=64, ubatch=128), {}, "Raise -b"),
        (Settings(batch=32, extra=("-ub", "64")), {}, "smaller than -ub 64"),
        (Settings(), {"repeats": 0}, "repeats"),
        (Settings(), {"generate": 0}, "generated tokens"),
    ],
)
def test_an_impossible_sweep_is_refused(packaged, tiny, settings, options, message):
    with pytest.raises(BadInput, match=message):
        sweep(packaged, tiny, settings, **options)
