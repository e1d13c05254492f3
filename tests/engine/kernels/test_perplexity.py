import re
from pydoc_data.topics import topics

import pytest

from eke.engine import kernel_switch
from eke.engine.logs.kernel_log import kernel_report
from eke.engine.process.child import run
from eke.settings import Settings
from tests.model.granite import granite_path


def perplexities(engine, model, folder, kernels, options):
    """With eke's attention and these `kernels`, then with stock's; and what eke's reported."""
    (text := folder / "text.txt").write_text(
        topics["execmodel"], encoding="utf-8"
    )  # Python's manual
    env, args = kernel_switch(engine, Settings(kernels=kernels))
    argv = [str(engine.path / "llama-perplexity"), "-m", str(model), "-f", str(text), *args]
    argv += f"-c 512 -b 512 -fa on {options}".split()
    logs = [run(argv, own, "measuring perplexity", 600).log() for own in (env, {})]
    assert not kernel_report(logs[1]).isa
    ours, stock = (float(re.search(r"Final estimate: PPL = ([\d.]+)", log)[1]) for log in logs)
    print(f"{model.name} {options}: {ours} against stock's {stock}")
    return ours, stock, kernel_report(logs[0])


@pytest.mark.native
@pytest.mark.parametrize("cache", ["f16", "q8_0"])
@pytest.mark.parametrize(("regime", "ubatch"), [("prefill", 512), ("batch", 4), ("decode", 1)])
def test_the_samples_perplexity_is_stocks(build, sample, tmp_path, cache, regime, ubatch):
    options = f"--chunks 2 -ub {ubatch} -ctk {cache} -ctv {cache}"
    ours, stock, report = perplexities(build("new"), sample.path, tmp_path, None, options)
    assert (regime, cache, cache) in {path[:3] for path in report.ran}
    assert ours == pytest.approx(stock, rel=0.015)


@pytest.mark.native
@pytest.mark.parametrize("ubatch", [512, 4, 1])
def test_a_trained_mixtures_perplexity_is_stocks(build, tmp_path, ubatch):
    # Rounding flips near ties between experts, which moves a single chunk's figure by 1%.
    options = f"--chunks 3 -ub {ubatch}"
    ours, stock, report = perplexities(build("new"), granite_path(), tmp_path, "eke", options)
    assert {op for op, *_ in report.ops} >= {"matmul", "experts", "router", "expert_sum"}
    assert ours == pytest.approx(stock, rel=0.01)
