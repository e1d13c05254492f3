"""Admits each op beside attention by itself. Inside the engine's server, on a tiny quantised hybrid
with experts, the library runs every op next to the engine's own nodes and compares the two."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from eke import attention
from eke.engine.binary import probe_cache
from eke.engine.binary.probe import Engine
from eke.engine.client.server import Server
from eke.engine.kernels.admission import Admission, admit, pairing
from eke.engine.logs.kernel_log import KernelReport
from eke.errors import EkeError
from eke.files import data_dir
from eke.model import Model, read_model
from eke.progress import QUIET, Progress
from eke.settings import Settings

_LENGTHS = (48, 49, 52)  # of the prompt: a prefill, a decode and a batch
_LIMIT = 60.0
UNUSED = "this engine's graphs have no node that it takes"


@dataclass(frozen=True)
class OpAdmissions:
    ops: dict[str, Admission]


def admit_kernels(engine: Engine, progress: Progress = QUIET) -> dict[str, Admission]:
    """Returns the admission of every op by name, attention first."""
    return {"attention": admit(engine, progress), **admit_ops(engine, progress)}


def usable_ops(engine: Engine, progress: Progress = QUIET) -> tuple[str, ...]:
    return tuple(op for op, verdict in admit_ops(engine, progress).items() if verdict.usable)


def admit_ops(engine: Engine, progress: Progress = QUIET) -> dict[str, Admission]:
    """Returns no ops if the library does not load there. A check with no failure is remembered."""
    library = attention.library_path()
    if library is None:
        return {}
    key = pairing(engine, library)
    if known := probe_cache.recall(OpAdmissions, key):
        return known.ops
    from eke.model.probes import write_probe

    progress.doing("Checking eke's other kernels against this engine")
    with tempfile.TemporaryDirectory(dir=data_dir("cache")) as scratch:
        path = Path(scratch, "probe.gguf")
        write_probe(path, "lfm2moe" if engine.lacks("qwen35moe") else "qwen35moe")
        ops = _check(engine, read_model(path))
    if ops and all(verdict.usable or verdict.reason == UNUSED for verdict in ops.values()):
        probe_cache.remember(key, OpAdmissions(ops))
    return ops


def _check(engine: Engine, model: Model) -> dict[str, Admission]:
    try:
        report = _compare(engine, model, ["all"])
        return {op: _judge(op, report) for op in report.offered if op != "attention"}
    except EkeError:
        pass
    # The server died, so each op gets one of its own.
    try:
        offered = _compare(engine, model, []).offered
    except EkeError:
        return {}
    return {op: _check_alone(engine, model, op) for op in offered if op != "attention"}


def _check_alone(engine: Engine, model: Model, op: str) -> Admission:
    try:
        return _judge(op, _compare(engine, model, [op]))
    except EkeError as error:
        return Admission(False, f"its check failed: {str(error).rstrip('.')}")


def _compare(engine: Engine, model: Model, ops: Sequence[str]) -> KernelReport:
    settings = Settings(
        context=256,
        threads=2,
        gpu_layers=0,
        attention="stock",
        kernels="eke",
        kernel_ops=tuple(ops),
        weight_copy_mib=64,
        devices="none",
    )
    with Server(engine, model, settings, limit=_LIMIT, env={"EKE_COMPARE": "1"}) as server:
        text = server.tokenize("Pack my box with five dozen liquor jugs, 0123456789 by 9876543210.")
        for length in _LENGTHS:
            server.complete(text[:length], 1, _LIMIT)
    return server.kernel_report()


def _judge(op: str, report: KernelReport) -> Admission:
    calls = [call for call in report.compared if call.op == op]
    if not calls:
        return Admission(False, report.why_idle if report.refused else UNUSED)
    worst = max(calls, key=lambda call: call.error)
    if not worst.agreed:
        reason = f"its output differs from stock's by {worst.error:.2g} with {worst.type}"
        return Admission(False, reason, report.isa)
    reason = f"it agrees with stock: {len(calls)} calls within {worst.error:.1g}"
    return Admission(True, reason, report.isa)
