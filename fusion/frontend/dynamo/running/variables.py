"""The lines of a launcher under construction, with what is known so far of each tensor in it."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from fusion.backends.torch_internals import reinterpret
from fusion.frontend.dynamo.running.expectations import Expectation, Expected
from fusion.frontend.dynamo.running.measures import Measures, Numbers, varies
from fusion.frontend.dynamo.running.script import Layout, Place, Script
from fusion.frontend.dynamo.running.strides import has_strides
from fusion.ir.layout import VECTOR_BYTES
from fusion.ir.scalar import ZERO, Scalar
from fusion.runtime.source import Line, Namespace, listed


class Mismatch(NamedTuple):
    """What a launcher returns if a tensor is not as it expects. The steps from `step` on have not run."""

    step: int
    variables: dict[str, Any]


@dataclass
class _Checks:
    """The tensors whose layouts are tested before one step, and those whose addresses are."""

    layouts: list[str] = field(default_factory=list)
    addresses: list[str] = field(default_factory=list)


class Variables:
    """Gives each step its tensors at the least cost, and tests once each tensor whose layout that relies on.

    The arguments are tested together at the start, and a library's result just before it is first relied on.
    """

    def __init__(self, script: Script, measures: Measures, namespace: Namespace) -> None:
        self._script, self._measures, self._constant = script, measures, namespace.constant
        self.lines: list[Line] = []
        self.misalignments: dict[str, int] = {}
        """The tensors whose layouts and addresses are certain, each with its bytes past a multiple of 16."""
        self.foreign: set[str] = set()
        """The results of custom ops, which may be tensors of any kind."""
        self._laid_out: set[str] = set()
        self._made: set[str] = set()
        self._merged: dict[Hashable, str] = {}
        self._given, self._at_entry, self._pending = frozenset(script.inputs), _Checks(), _Checks()
        self._numbers = itertools.count()

    def temporary(self) -> str:
        return f"t{next(self._numbers)}"

    def place(self, name: str) -> Place:
        return self._script.places.get(name) or Place(name, ZERO)

    def base_misalignment(self, name: str) -> int:
        base = self.place(name).base
        return self.misalignments.get(base, self._script.layouts[base].misalignment)

    def vouch_for(self, name: str, strides: Sequence[Scalar], misalignment: int) -> None:
        """Notes a tensor that the launcher has made. It needs no test if it has the strides that are expected of it."""
        if (expected := self._script.layouts.get(name)) is not None:
            dims = zip(*map(self._measures.present, (expected.shape, expected.strides, tuple(strides))), strict=True)
            if any(size > 1 and wanted != made for size, wanted, made in dims):
                return
        self.misalignments[name] = misalignment

    def rely_on(self, name: str, *, address: bool) -> None:
        """Notes that the next step needs the layout of a tensor's base, and perhaps its alignment too."""
        base = self.place(name).base
        if base in self.misalignments:
            return
        checks = self._at_entry if base in self._given else self._pending
        if base not in self._laid_out:
            self._laid_out.add(base)
            checks.layouts.append(base)
        if address:
            self.misalignments[base] = self._script.layouts[base].misalignment
            checks.addresses.append(base)

    def check(self, step: int, reads: Iterable[str]) -> None:
        """Tests what has been relied on since the last step. The variables that the step `reads` stay alive so far."""
        text, self._pending = self._test(self._pending, step), _Checks()
        self.lines.append(Line(text, (), tuple(self._script.sources(reads))))

    def entry_check(self) -> Line:
        return Line(self._test(self._at_entry, 0), (), tuple(self._at_entry.layouts))

    def leave_unless(self, condition: str, step: int) -> str:
        return f"if not ({condition}): return {self._constant(Mismatch, 'mismatch')}({step}, locals())"

    def in_aten(self, name: str) -> str:
        """A variable as the program made it, so a view is one that autograd knows of."""
        self.lines += self._script.making([name], self._made)
        return name

    def is_made(self, name: str) -> bool:
        return name in self._made or name not in self._script.places

    def by_layout(self, name: str) -> str:
        """A tensor with the memory and the layout of a variable. A chain of views takes one call, or none."""
        if self.is_made(name):
            return name
        (base, offset), layouts = self.place(name), self._script.layouts
        layout = layouts[name][:2]
        if offset is ZERO and layout == layouts[base][:2]:
            return base
        if (key := (base, offset, layout)) not in self._merged:
            merged = self._merged[key] = self.temporary()
            self.lines.append(self.view(merged, base, (*layout, offset)))
        return self._merged[key]

    def by_address(self, name: str) -> str:
        """A tensor that starts where a variable does. A kernel needs no more."""
        base, offset = self.place(name)
        return base if offset is ZERO else self.by_layout(name)

    def view(self, name: str, base: str, layout: tuple[Numbers, ...]) -> Line:
        """The line that makes a tensor on the memory of `base`, from a shape, strides and an offset."""
        call = f"{self._constant(reinterpret, 'reinterpret')}({base}, {listed(map(self._measures.name, layout))})"
        return Line(f"{name} = {call}", (name,), (base,))

    def _test(self, checks: _Checks, step: int) -> str:
        layouts = self._script.layouts
        tests = list(self._layout_tests(checks.layouts)) if checks.layouts else []
        tests += (f"{x}.data_ptr() & {VECTOR_BYTES - 1} == {layouts[x].misalignment}" for x in checks.addresses)
        return self.leave_unless(" and ".join(tests), step) if tests else ""

    def _layout_tests(self, names: Sequence[str]) -> Iterator[str]:
        """Python that tests the tensors' kinds and static layouts in one call, and then each dynamic layout."""
        layouts = {name: self._script.layouts[name] for name in names}
        # Torch's guard aborts the process on a nested tensor.
        yield from (f"not {name}.is_nested" for name in names if name in self.foreign)
        expectation = self._constant(Expectation(list(map(self._expected, layouts.values()))), "expected")
        yield f"({expectation}.recognises({listed(names)}) or {expectation}.admits({listed(names)}))"
        for name, layout in layouts.items():
            if varies((layout.shape, layout.strides)):
                shape, strides = map(self._measures.name, (layout.shape, layout.strides))
                lenient = f"{self._constant(has_strides, 'has_strides')}({name}, {strides})"
                yield f"{name}.shape == {shape} and ({name}.stride() == {strides} or {lenient})"

    def _expected(self, layout: Layout) -> Expected:
        numbers = layout.shape, layout.strides
        static = None if varies(numbers) else self._measures.present(numbers)
        return Expected(layout.dtype, layout.device, len(layout.shape), static)
