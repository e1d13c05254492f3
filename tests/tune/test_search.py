"""The search on simulated machines, whose true turn times are known."""

import math
import random
from dataclasses import replace

import pytest

from eke.errors import EkeError, EngineError
from eke.measure import Measurement, Trial, Workload
from eke.settings import Settings
from eke.tune.search import Search
from eke.tune.space import Change, Space

BASELINE = Settings(attention="stock")
SPACE = Space(
    kernel=True,
    flash_by_default=True,
    cache_types=("f16", "q8_0"),
    default_threads=6,
    cores=6,
    threads=12,
    prompt=512,
)


class Simulated:
    """A turn takes 10 s, times the factor of each (field, value) that the settings have."""

    def __init__(self, factors, budget=1e6, noise=0.0, drift=0.0, seed=0):
        self.factors, self.left, self.noise, self.drift = factors, budget, noise, drift
        self.draw, self.trials = random.Random(seed), []

    def remaining(self):
        return self.left

    def true_time(self, settings):
        mine = (
            f for (field, value), f in self.factors.items() if getattr(settings, field) == value
        )
        return 10 * math.prod(mine)

    def trial(self, settings, patience, reserve, purpose):
        seconds = self.true_time(settings) * self.draw.lognormvariate(0, self.noise)
        seconds *= (1 + self.drift) ** len(self.trials)
        allowed = min(patience or math.inf, self.left - reserve)
        if math.isnan(seconds):
            trial, seconds = Trial(settings, "failed", detail="died of SIGABRT"), 1
        elif seconds > allowed:
            trial = Trial(settings, "too slow" if allowed == patience else "out of time")
        else:
            trial = Trial(settings, "ok", Measurement(Workload(), seconds / 2, seconds / 2))
        self.left -= min(seconds, allowed)
        self.trials.append(trial)
        return trial


def search(bench, **space):
    return Search(bench, BASELINE, replace(SPACE, **space).changes).run()


def verdicts(outcome):
    return {step.change.label: step.verdict for step in outcome.steps}


def test_climbs_one_change_at_a_time_to_the_best():
    factors = {("attention", "eke"): 0.5, ("threads", 3): 0.8, ("ubatch", 256): 0.9}
    outcome = search(Simulated(factors | {("ubatch", 128): 0.8, ("ubatch", 64): 0.95}))
    ladder = {step.change.label: step.gain.value for step in outcome.steps if step.accepted}
    assert ladder == pytest.approx(
        {
            "eke's attention kernel": 2,
            "3 threads for decode": 1.25,
            "ubatch 256": 1 / 0.9,
            "ubatch 128": 0.9 / 0.8,
        }
    )
    assert outcome.gain.value == pytest.approx(1 / (0.5 * 0.8 * 0.8))
    assert (outcome.baseline.turn_seconds, outcome.best.turn_seconds) == pytest.approx((10, 3.2))


def test_the_same_search_turns_flash_attention_on_for_one_card_and_off_for_another():
    gtx_970 = Simulated({("flash_attn", "on"): 1 / 1.75, ("cache_k", "q8_0"): 1.3}, noise=0.02)
    found = search(gtx_970, kernel=False, flash_by_default=False).settings
    assert (found.flash_attn, found.cache_k) == ("on", None)
    gtx_1060 = Simulated({("flash_attn", "off"): 1 / 1.14}, noise=0.02)
    assert search(gtx_1060, kernel=False).settings.flash_attn == "off"


def test_a_clear_loser_gets_one_turn_and_a_crash_is_a_result():
    bench = Simulated(
        {("attention", "eke"): math.nan, ("flash_attn", "off"): 9, ("threads", 5): 0.7}
    )
    outcome = search(bench)
    assert verdicts(outcome)["eke's attention kernel"] == "failed"
    assert verdicts(outcome)["flash attention off"] == "too slow"
    assert sum(trial.settings.flash_attn == "off" for trial in bench.trials) == 1
    assert outcome.settings.threads == 5


def test_rivals_take_turns_going_first():
    bench = Simulated({("ubatch", 1): 0.9})
    Search(bench, BASELINE, lambda best: [Change("x", replace(best, ubatch=1))]).run()
    assert "".join("AB"[t.settings.ubatch == 1] for t in bench.trials) == "ABBAABBA"


@pytest.mark.parametrize("drift", [0, -0.03, 0.03])
def test_noise_and_drift_are_seldom_taken_for_a_gain(drift):
    outcomes = [search(Simulated({}, noise=0.05, drift=drift, seed=seed)) for seed in range(150)]
    steps = [step for outcome in outcomes for step in outcome.steps]
    assert sum(step.accepted for step in steps) / len(steps) < 0.02


def test_a_real_gain_is_seldom_lost_in_noise():
    benches = (Simulated({("attention", "eke"): 0.8}, noise=0.05, seed=s) for s in range(150))
    assert sum(search(bench).settings.attention == "eke" for bench in benches) >= 144


@pytest.mark.parametrize("later", [3, math.nan], ids=["slower", "crashes"])
def test_a_gain_that_fresh_pairs_do_not_repeat_is_taken_back(later):
    class Fickle(Simulated):
        def trial(self, settings, patience, reserve, purpose):
            self.factors = {("attention", "eke"): later if "accepted changes" in purpose else 0.8}
            return super().trial(settings, patience, reserve, purpose)

    outcome = search(Fickle({}))
    assert (outcome.settings, outcome.gain) == (BASELINE, None)
    assert verdicts(outcome)["eke's attention kernel"] == "not confirmed"


@pytest.mark.parametrize("budget", [30, 45, 80, 130])
def test_no_trial_starts_that_the_budget_cannot_finish(budget):
    bench = Simulated({("attention", "eke"): 0.3, ("cache_k", "q8_0"): 0.7}, budget)
    outcome = search(bench)
    assert all(trial.status != "out of time" for trial in bench.trials)
    assert outcome.settings.attention == "eke"
    assert outcome.gain.value == pytest.approx(10 / bench.true_time(outcome.settings))


def test_a_costly_candidate_cannot_use_up_the_last_comparison():
    class SlowToFill(Simulated):
        def trial(self, settings, patience, reserve, purpose):
            if settings.flash_attn == "off":
                self.left = reserve
            return super().trial(settings, patience, reserve, purpose)

    outcome = search(SlowToFill({("attention", "eke"): 0.5, ("ubatch", 256): 0.5}))
    assert verdicts(outcome)["flash attention off"] == "out of time"
    assert (outcome.gain.value, outcome.gain.samples) == (pytest.approx(4), 2)


def test_one_pair_settles_only_a_gain_beyond_any_swing():
    assert search(Simulated({("attention", "eke"): 0.2}, 14)).settings.attention == "eke"
    assert search(Simulated({("attention", "eke"): 0.5}, 16)).settings == BASELINE


def test_without_a_baseline_there_is_no_answer():
    with pytest.raises(EkeError, match="Raise --budget"):
        search(Simulated({}, 5))
    with pytest.raises(EngineError, match="baseline failed: died of SIGABRT"):
        search(Simulated({("attention", "stock"): math.nan}))


def test_a_kernel_that_was_asked_for_stays_even_if_slower():
    outcome = search(Simulated({("attention", "eke"): 2}), kernel_required=True)
    assert outcome.settings.attention == "eke"
    assert outcome.gain.value == pytest.approx(0.5)
    assert "flash attention off" not in verdicts(outcome)


@pytest.mark.parametrize("field", ["flash_attn", "cache_k", "threads", "threads_batch", "ubatch"])
def test_what_the_user_fixed_is_never_changed(field):
    def touched(**space):
        bench = Simulated({})
        search(bench, kernel=False, **space)
        default = (None, 6) if field == "threads_batch" else (None,)
        return any(getattr(trial.settings, field) not in default for trial in bench.trials)

    assert touched()
    assert not touched(fixed=frozenset([field]))


def test_a_container_quota_is_tried_first():
    first = next(replace(SPACE, default_threads=32, cores=2, threads=2).changes(BASELINE))
    assert first.settings.threads == 2
