"""An engine may use the kernel only after a child process has shown that they work together."""

import hashlib
import os
import random
import tempfile
from dataclasses import dataclass
from pathlib import Path

from eke import attention
from eke.engine import memo
from eke.engine.logs import KernelReport
from eke.engine.probe import Engine
from eke.engine.server import Server
from eke.errors import EkeError
from eke.files import data_dir
from eke.model import Model, read_model
from eke.progress import QUIET, Progress
from eke.settings import Attention, Settings

# Stock rounds Q to the cache's type and may sum in f16, so a right kernel does not score zero.
# docs/kernel.md has what right and wrong kernels score against these limits.
MAX_LOGIT_ERROR = {"f16": 0.1, "q8_0": 0.25}
_STEPS = (150, 1, 1, 3, 40, 1)  # tokens added by each request: ragged prefills, and decodes
_LIMIT = 60.0

Logits = list[dict[int, float]]


@dataclass(frozen=True)
class Admission:
    usable: bool
    reason: str
    isa: str | None = None
    logit_error: float | None = None


def admit(engine: Engine, progress: Progress = QUIET) -> Admission:
    """A pass is remembered until the engine's files or the kernel change; a failure is retried."""
    library = attention.library_path()
    if library is None:
        return Admission(False, attention.ABSENT)
    try:
        # Hashed and not loaded: a broken library must not take eke's own process down.
        kernel = hashlib.sha256(library.read_bytes()).hexdigest()
        key = f"{engine.identity} {kernel} {os.environ.get('EKE_FA_ISA', '')}"
        if known := memo.recall(Admission, key):
            return known
        progress.doing("Checking eke's kernel against this engine")
        with tempfile.TemporaryDirectory(dir=data_dir("cache")) as scratch:
            admission = _compare(engine, _probe_model(Path(scratch, "probe.gguf")))
    except (EkeError, OSError, LookupError, TypeError) as error:
        return Admission(False, f"its check failed: {str(error).rstrip('.')}")
    if admission.usable:
        memo.remember(key, admission)
    return admission


def _probe_model(path: Path) -> Model:
    from eke.model.presets import Preset
    from eke.model.twin import write_random
    from eke.model.vocabulary import byte_vocabulary

    # F32, because quantised layers would round small differences up into large ones.
    shape = Preset("qwen3", layers=2, heads=6, kv_heads=2, quantised=False)
    write_random(path, "admission", shape, byte_vocabulary())
    return read_model(path)


def _compare(engine: Engine, model: Model) -> Admission:
    worst, isa = 0.0, None
    for cache, limit in MAX_LOGIT_ERROR.items():
        ours, report = _logits(engine, model, cache, "eke")
        if not {("prefill", cache, cache), ("decode", cache, cache)} <= {r[:3] for r in report.ran}:
            return Admission(False, report.why_idle)
        isa = min(report.ran)[3]
        stock, _ = _logits(engine, model, cache, "stock")
        for mine, theirs in zip(ours, stock, strict=True):
            error = max(abs(mine[token] - logit) for token, logit in theirs.items())
            if error > limit:
                reason = f"the kernel's logits differ from stock's by {error:.2f} ({cache} cache)"
                return Admission(False, reason, isa, error)
            worst = max(worst, error)
    reason = f"the {isa} kernel ran, and its logits are within {worst:.3f} of stock's"
    return Admission(True, reason, isa, worst)


def _logits(
    engine: Engine, model: Model, cache: str, kernel: Attention
) -> tuple[Logits, KernelReport]:
    """Log-probabilities of the whole vocabulary after each step of one fixed prompt."""
    settings = Settings(
        context=512,
        threads=2,
        gpu_layers=0,
        flash_attn="on",
        cache_k=cache,
        cache_v=cache,
        attention=kernel,
        extra=("-dev", "none"),
    )
    vocabulary = len(model.metadata["tokenizer.ggml.tokens"])
    prompt: list[int] = []
    found: Logits = []
    draw = random.Random(0)
    with Server(engine, model, settings, limit=_LIMIT) as server:
        letters = server.tokenize("abcdefgijklmnopqrstuvwxyz0123456789")
        for step in _STEPS:
            prompt += draw.choices(letters, k=step)
            reply = server.complete(prompt, 1, _LIMIT, n_probs=vocabulary, temperature=0)
            top = reply.document["completion_probabilities"][0]["top_logprobs"]
            # A NaN arrives as null, which float() refuses.
            found.append({entry["id"]: float(entry["logprob"]) for entry in top})
    return found, server.kernel_report()
