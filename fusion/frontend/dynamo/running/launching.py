"""Runs a graph, call after call, with one generated launcher for each class of its dynamic sizes."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any, TypeAlias

from fusion._forks import fork_safe_lock
from fusion.frontend.dynamo.running.inlining import SETTINGS, Launcher, write_launcher
from fusion.frontend.dynamo.running.script import RegionCall, Script
from fusion.frontend.dynamo.running.variables import Mismatch
from fusion.runtime.caches import Bounded
from fusion.runtime.source import Line, Namespace, listed, with_dels

_Ready: TypeAlias = tuple[Callable[..., Any], tuple[Any, ...]]
"""A launcher's function, and its measures at one set of sizes."""

_caching = fork_safe_lock()


class GraphRunner:
    """The function of a graph. It takes its arguments out of a list, so that it can free them.

    A size that has been seen has its measures. A new one usually lies in the class of a launcher, and is only measured.
    If a tensor is not laid out as in tracing, the rest of the call runs region by region, and each checks its own.
    """

    def __init__(self, script: Script) -> None:
        self._script, names = script, Namespace()
        executors = {step.executor for step in script.steps if isinstance(step, RegionCall)}
        settings = {*SETTINGS, *(f for each in executors for f in each.settings)}
        parts = [*script.sizes.values(), *(f"{names.constant(each)}()" for each in settings)]
        self._key = names.define("key(arguments)", [f"return ({listed(parts)})"])
        self._ready: Bounded[Hashable, _Ready] = Bounded(1024)
        self._launchers: Bounded[Launcher, Hashable] = Bounded(256)
        """Each launcher, with the settings of torch that it was written for."""
        self._rests: Bounded[Hashable, Callable[[dict[str, Any]], Any]] = Bounded(64)

    def __reduce__(self) -> tuple[Any, ...]:
        return GraphRunner, (self._script,)

    def __call__(self, arguments: list[Any]) -> Any:
        key = self._key(arguments)
        launch, measures = self._ready.get(key) or self._measure(key)
        results = launch(arguments, measures)
        return self._finish(*results) if type(results) is Mismatch else results

    def _measure(self, key: tuple[Any, ...]) -> _Ready:
        sizes, settings = key[: len(self._script.sizes)], key[len(self._script.sizes) :]
        for launcher, written_for in [*self._launchers.items()]:
            if written_for == settings and (measures := launcher.measure(*sizes)) is not None:
                break
        else:
            launcher = write_launcher(self._script, dict(zip(self._script.sizes, sizes, strict=True)))
            measures = launcher.measure(*sizes)
            assert measures is not None
        with _caching:
            self._launchers.put(launcher, settings)
            return self._ready.put(key, (launcher.launch, measures))

    def _finish(self, step: int, variables: dict[str, Any]) -> Any:
        """Runs the steps from `step` on. It takes the variables out of the dict, so that it can free them."""
        alive = tuple(variables)
        if (rest := self._rests.get((step, alive))) is None:
            freed = tuple(name for name in alive if not name.startswith("sym"))  # No line says which sizes it reads.
            unpack = Line(f"[{listed(alive)}] = variables.values(); variables.clear()", freed)
            lines = [unpack, *self._script.checked_lines(step, variables)]
            rest = Namespace(self._script.constants.items()).define("finish(variables)", with_dels(lines))
            with _caching:
                self._rests.put((step, alive), rest)
        return rest(variables)
