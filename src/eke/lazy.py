"""Lets a package offer names whose modules are slow to import."""

import importlib.util
from collections.abc import Callable


def exports(package: str, **modules: str) -> Callable[[str], object]:
    """Returns a package's `__getattr__`. Each keyword is a name, and its value the module."""

    def get(name: str) -> object:
        if name in modules:
            return getattr(importlib.import_module(f"{package}.{modules[name]}"), name)
        if name.isidentifier() and importlib.util.find_spec(f"{package}.{name}"):
            return importlib.import_module(f"{package}.{name}")
        raise AttributeError(f"module {package!r} has no attribute {name!r}")

    return get
