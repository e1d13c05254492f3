"""Keeps the names of earlier releases working. renamed.toml says where each module is now."""

import functools
import importlib
import tomllib
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any, TypeVar

Class = TypeVar("Class", bound=type)

_TABLE = tomllib.loads(Path(__file__).with_name("renamed.toml").read_text(encoding="utf-8"))
RENAMED = {f"eke.{top}.{name}": row for top, rows in _TABLE.items() for name, row in rows.items()}


class OldModule(ModuleType):
    """A module that also answers to the names which it used to have."""

    def __getattr__(self, name: str) -> Any:
        row, (_, top, own) = RENAMED[self.__name__], self.__name__.split(".", 2)
        # `from package import submodule` asks here first, and must not import the other modules.
        is_submodule = Path(__file__).parent.joinpath(top, own, f"{name}.py").exists()
        for place in () if name.startswith("_") or is_submodule else row.get("in", [own]):
            names = vars(importlib.import_module(f"eke.{top}.{place}"))
            if (new := row.get(name, name)) in names:
                return names[new]
        raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")


class OldModuleFinder:
    """Makes each module in the table an OldModule, which is empty if its file has moved."""

    def find_spec(self, name: str, path: Sequence[str] | None, *_: object) -> ModuleSpec | None:
        if name not in RENAMED:
            return None
        no_code: Any = SimpleNamespace(exec_module=lambda module: None)
        spec = PathFinder.find_spec(name, path) or ModuleSpec(name, no_code, is_package=True)
        vars(spec.loader)["create_module"] = lambda spec: OldModule(name)
        return spec


def renamed(**fields: str) -> Callable[[Class], Class]:
    """Lets a dataclass take and give its fields by their old names too, given as old="new"."""

    def decorate(cls: Any) -> Any:
        init = cls.__init__

        @functools.wraps(init)
        def translating(self: object, *args: object, **named: object) -> None:
            old = {fields[name]: named.pop(name) for name in fields if name in named}
            init(self, *args, **named | old)

        cls.__init__, vars(translating)["old_names"] = translating, fields
        for old, new in fields.items():
            setattr(cls, old, property(functools.partial(lambda n, it: getattr(it, n), new)))
        return cls

    return decorate
