"""Keeps the names of earlier releases working. renamed.toml says where each module is now."""

import functools
import importlib
import tomllib
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

Class = TypeVar("Class", bound=type)


@functools.cache
def moved_modules() -> dict[str, dict[str, Any]]:
    table = tomllib.loads(Path(__file__).with_name("renamed.toml").read_text(encoding="utf-8"))
    return {f"eke.{top}.{name}": row for top, rows in table.items() for name, row in rows.items()}


def old_names(module: str) -> Callable[[str], Any]:
    """Returns a `__getattr__` that finds the names which `module` used to have."""

    def get(name: str) -> Any:
        row, package = moved_modules()[module], module.rpartition(".")[0]
        # `from package import submodule` asks here first, and must not import the others.
        is_submodule = Path(__file__).parent.joinpath(*module.split(".")[1:], f"{name}.py").exists()
        for place in () if name.startswith("_") or is_submodule else row["now"]:
            names = vars(importlib.import_module(f"{package}.{place}"))
            if (new := row.get(name, name)) in names:
                return names[new]
        raise AttributeError(f"module {module!r} has no attribute {name!r}")

    return get


class OldModules:
    """Python asks this finder last, and so only for modules that no longer exist."""

    def find_spec(self, name: str, *_: object, **__: object) -> ModuleSpec | None:
        loader: Any = self
        return ModuleSpec(name, loader) if name[:4] == "eke." and name in moved_modules() else None

    def create_module(self, spec: ModuleSpec) -> None:
        """Leaves that to Python."""

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = old_names(module.__name__)


def renamed(**fields: str) -> Callable[[Class], Class]:
    """Lets a dataclass take and give its fields by their old names too, given as old="new"."""

    def decorate(cls: Any) -> Any:
        init = cls.__init__

        @functools.wraps(init)
        def translating(self: object, *args: object, **named: object) -> None:
            old = {fields[name]: named.pop(name) for name in fields if name in named}
            init(self, *args, **named | old)

        cls.__init__ = translating
        for old, new in fields.items():
            setattr(cls, old, property(functools.partial(lambda n, it: getattr(it, n), new)))
        return cls

    return decorate
