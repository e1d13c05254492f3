import re
from pydoc_data.topics import topics

import pytest

from eke.engine import kernel_switch
from eke.engine.logs import kernel_report
from eke.engine.process import run
from eke.settings import Settings


@pytest.mark.native
@pytest.mark.parametrize("cache", ["f16", "q8_0"])
@pytest.mark.parametrize(("regime", "ubatch"), [("prefill", 512), ("batch", 4), ("decode", 1)])
def test_the_samples_perplexity_is_stocks(build, sample, tmp_path, cache, regime, ubatch):
    engine, text = build("new"), tmp_path / "text.txt"
    text.write_text(topics["execmodel"], encoding="utf-8")  # prose from Python's manual
    argv = [str(engine.path / "llama-perplexity"), "-m", str(sample.path), "-f", str(text)]
    argv += f"-c 512 -b 512 --chunks 2 -fa on -ub {ubatch} -ctk {cache} -ctv {cache}".split()
    env, args = kernel_switch(engine, Settings())
    logs = [run(argv + args, own, "measuring perplexity", 600).log() for own in (env, {})]
    assert (regime, cache, cache) in {path[:3] for path in kernel_report(logs[0]).ran}
    assert not kernel_report(logs[1]).ran
    ours, stock = (float(re.search(r"Final estimate: PPL = ([\d.]+)", log)[1]) for log in logs)
    print(f"{cache} {regime}: {ours} against stock's {stock}")
    assert ours == pytest.approx(stock, rel=0.015)
