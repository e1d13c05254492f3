"""Tells whether a measurement still describes this model, engine, driver and hardware."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from eke.engine import Engine
from eke.engine.binary.probe import SERVER, identity_of
from eke.errors import BadInput
from eke.hardware import Machine
from eke.model import Model, read_model

Stamp = Mapping[str, Any]


def stamp(model: Model, engine: Engine, machine: Machine) -> Stamp:
    return {
        "model_id": model.identity,
        "model_path": str(model.path),
        "engine_id": engine.identity,
        "engine_path": str(engine.path),
        "devices": _devices(engine),
        "machine_id": machine.identity,
        "gpus": [{"driver": gpu.driver, "driver_cuda": gpu.driver_cuda} for gpu in machine.gpus],
    }


def changes_since(
    then: Stamp, machine: Machine, model: Model | None = None, engine: Engine | None = None
) -> tuple[str, ...]:
    """Names what has changed. Without a model or an engine, it reads the measured files."""
    folder, changed = Path(then["engine_path"]), []
    if (model.identity if model else _model_at(then["model_path"])) != then["model_id"]:
        changed.append("model")
    at_path = identity_of(folder) if (folder / SERVER).exists() else None
    if (engine.identity if engine else at_path) != then["engine_id"]:
        changed.append("engine")
    if machine.identity != then["machine_id"]:
        changed.append("hardware")
    elif _driver_changed(then, machine, None if "engine" in changed else engine):
        changed.append("driver")
    return tuple(changed)


def _driver_changed(then: Stamp, machine: Machine, engine: Engine | None) -> bool:
    """Only NVIDIA's driver states its version. Others show in what the engine calls the devices."""
    for old, new in zip(then["gpus"], machine.gpus, strict=False):
        same_version = old.get("driver", "") in ("", new.driver)
        if tuple(old["driver_cuda"]) != new.driver_cuda or not same_version:
            return True
    return engine is not None and then.get("devices", _devices(engine)) != _devices(engine)


def _devices(engine: Engine) -> list[str]:
    return [f"{gpu.name}: {gpu.description}" for gpu in engine.gpus]


def _model_at(path: str) -> str | None:
    try:
        return read_model(path).identity
    except BadInput:
        return None
