"""Makes other code's imports of DeepGEMM or nvFuser find fusion."""

from __future__ import annotations

import importlib
import sys
import threading
from collections.abc import Iterator
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import NamedTuple


class _Package(NamedTuple):
    """Another library's package, as the names of two of our modules."""

    interface: str
    """The module whose `__all__` has the package's names. The modules among them are its submodules."""
    versions: str
    """The module that has the version of the API, as `__version__`."""
    omitted: tuple[str, ...] = ()
    """The names in that `__all__` that the package does not have."""
    unlisted: tuple[str, ...] = ()
    """The submodules that are in no `__all__`, because a star import of one would hide another name, such as `math`."""
    companions: tuple[str, ...] = ()
    """The other packages that are installed with it, and that its callers take some of the same names from."""


_PACKAGES = {
    "deep_gemm": _Package(
        "fusion.gemm",
        "fusion.gemm",
        unlisted=("testing.bench", "testing.numeric", "testing.utils", "utils.layout", "utils.math"),
    ),
    "nvfuser_direct": _Package(
        "fusion", "fusion.nvfuser_direct_version", omitted=("alias", "gemm"), companions=("nvfuser",)
    ),
}
_ORIGIN = "fusion.alias"
_registering = threading.Lock()


def alias(name: str) -> None:
    """Makes imports of the package `name` and its submodules find fusion, in this process.

    `name` is `"deep_gemm"` or `"nvfuser_direct"`. The real package may be installed, but must not have been imported.
    A second call changes nothing.
    """
    if not isinstance(name, str) or name not in _PACKAGES:
        raise ValueError(f"fusion has no alias {name!r}; the choices are {', '.join(_PACKAGES)}")
    with _registering:
        names = (name, *_PACKAGES[name].companions)
        loaded = {key: x for key, x in sys.modules.copy().items() if key.partition(".")[0] in names and x is not None}
        if real := [key for key, x in loaded.items() if not is_alias(x)]:
            raise RuntimeError(f"{real[0]} is already imported, so call fusion.alias({name!r}) earlier")
        for missing in (each for each in names if each not in loaded):
            sys.modules.update(_modules_of(missing, _PACKAGES[name]))


def is_alias(module: ModuleType) -> bool:
    """True if `alias` made the module."""
    return getattr(getattr(module, "__spec__", None), "origin", None) == _ORIGIN


def _modules_of(name: str, package: _Package) -> dict[str, ModuleType]:
    """The modules that stand for a package and its submodules, by their names."""
    module = _mirror(name, importlib.import_module(package.interface), package.omitted)
    version = importlib.import_module(package.versions).__version__
    vars(module)["__version__"] = version
    if hasattr(module, "version"):
        vars(module)["version"] = lambda: version
    modules = {x.__name__: x for x in _with_submodules(module)}
    for path in package.unlisted:
        key = f"{name}.{path}"
        parent, _, last = key.rpartition(".")
        modules[key] = _mirror(key, importlib.import_module(f"{package.interface}.{path}"))
        vars(modules[parent]).setdefault(last, modules[key])
    return modules


def _mirror(name: str, source: ModuleType, omitted: tuple[str, ...] = ()) -> ModuleType:
    """A module with the public names of `source`. Its search path is empty, so no file of ours is imported twice."""
    module = ModuleType(name, source.__doc__)
    module.__spec__ = ModuleSpec(name, None, origin=_ORIGIN, is_package=True)
    module.__package__, module.__path__, module.__file__ = name, [], source.__file__
    names = vars(module)["__all__"] = [key for key in source.__all__ if key not in omitted]
    for key in names:
        value = getattr(source, key)
        setattr(module, key, _mirror(f"{name}.{key}", value) if isinstance(value, ModuleType) else value)
    return module


def _with_submodules(module: ModuleType) -> Iterator[ModuleType]:
    yield module
    for value in vars(module).values():
        if isinstance(value, ModuleType):
            yield from _with_submodules(value)
