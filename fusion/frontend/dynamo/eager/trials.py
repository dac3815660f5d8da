"""Runs a traced call in eager, on stand-ins for its tensors, to learn whether eager takes it."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from fusion.backends.torch_internals import is_out_of_memory
from fusion.frontend.dynamo.internals import outside_tracing, tree_leaves, tree_map_only
from fusion.frontend.dynamo.nodes import SYMBOLIC

SMALL = 8
"""Sizes up to this are kept in a stand-in. Larger ones shrink, but keep their order and their parity."""

_CPU = torch.device("cpu")
_PLAIN = (bool, int, float, complex, str, type(None), torch.dtype, torch.device, torch.layout, torch.memory_format)
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


@dataclass(frozen=True)
class Operand:
    """A description of a tensor, from which a stand-in is made."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device


@dataclass(frozen=True)
class Trial:
    """One call to make in eager."""

    function: Callable[..., Any]
    arguments: dict[Any, Any]
    """The arguments by position or by name, with plain numbers, and an `Operand` for each tensor."""
    sizes: Collection[int | str] | None
    """The arguments that hold sizes, and shrink with the tensors. None if nothing may shrink."""
    fill: int = 0
    """What the stand-ins hold. Zero is valid as an index, a probability and a mask."""

    @staticmethod
    def of(function: Callable[..., Any], arguments: Mapping[Any, Any], sizes: Collection[Any] | None) -> Trial | None:
        """Describes a call. Gives None for a generator, or a size that depends on data, which have no stand-ins."""
        if not all(map(_is_plain, tree_leaves(arguments))):
            return None
        trial = Trial(function, tree_map_only((torch.Tensor, *SYMBOLIC), _described, dict(arguments)), sizes)
        is_present = trial.device.type == "cpu" or (trial.device.type == "cuda" and torch.cuda.is_available())
        return trial if is_present else None

    @property
    def operands(self) -> list[Operand]:
        return [x for x in tree_leaves(self.arguments) if isinstance(x, Operand)]

    @property
    def device(self) -> torch.device:
        devices = (*(x.device for x in self.operands), self.arguments.get("device") or _CPU)
        return next((device for device in devices if device.type != "cpu"), _CPU)

    def given(self, name: str, value: Any) -> Trial:
        """The same trial with one argument replaced."""
        return replace(self, arguments={**self.arguments, name: value})

    def refusal(self) -> Exception | None:
        """Eager's error, or None. Any attempt that succeeds settles it, so only a refusal is tried at its true size."""
        error = None
        for attempt in self._attempts():
            if (error := attempt._error()) is None:
                break
        return error

    def _attempts(self) -> Iterator[Trial]:
        """The trials to make, cheapest first.

        A CPU is asked before a GPU, which would have to load a kernel. A GPU accepts what a CPU does, except that some
        of its kernels need floats.
        """
        small = self._shrunk()
        is_pointwise = torch.Tag.pointwise in getattr(self.function, "tags", ())
        if self.device != _CPU and (is_pointwise or all(x.dtype in _FLOATS for x in self.operands[:1])):
            moved = small._with_operands(lambda x: replace(x, device=_CPU))
            yield moved.given("device", _CPU) if "device" in self.arguments else moved
        yield small
        if small != self:
            yield self

    def _with_operands(self, change: Callable[[Operand], Any]) -> Trial:
        return replace(self, arguments=tree_map_only(Operand, change, self.arguments))

    def _shrunk(self) -> Trial:
        if self.sizes is None:
            return self
        named = {name: value for name, value in self.arguments.items() if name in self.sizes}
        sizes = {size for size in tree_leaves((named, [x.shape for x in self.operands])) if isinstance(size, int)}
        large = enumerate(sorted(size for size in sizes if size > SMALL), 1)
        small = {size: min(size, SMALL + 2 * rank + size % 2) for rank, size in large}

        def shrink(value: Any) -> Any:
            return tree_map_only(int, lambda size: size if size <= SMALL else small[size], value)

        trial = self._with_operands(lambda x: replace(x, shape=shrink(x.shape)))
        return replace(trial, arguments={**trial.arguments, **shrink(named)})

    def _error(self) -> Exception | None:
        gpus = [self.device] * (self.device != _CPU)
        draws = torch.Tag.nondeterministic_seeded in getattr(self.function, "tags", ())
        with outside_tracing(), torch.random.fork_rng(gpus, enabled=draws), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            try:
                made = self._with_operands(lambda x: torch.full(x.shape, self.fill, dtype=x.dtype, device=x.device))
                named = {name: value for name, value in made.arguments.items() if isinstance(name, str)}
                self.function(*(value for name, value in made.arguments.items() if name not in named), **named)
            except (RuntimeError, IndexError, TypeError, ValueError, OverflowError) as error:
                # Our kernels may be deterministic where eager's are not, and may need less memory.
                is_excused = "deterministic" in str(error) or is_out_of_memory(error)
                return None if is_excused else error.with_traceback(None)
        return None


def _is_plain(x: object) -> bool:
    if isinstance(x, torch.Tensor):
        return x.layout is torch.strided and all(isinstance(n, int) or n.node.hint is not None for n in x.shape)
    return isinstance(x, (*_PLAIN, *SYMBOLIC))


def _described(x: Any) -> Any:
    """An argument as a `Trial` holds it. A number that depends on data becomes 1, which any op accepts."""
    if isinstance(x, torch.Tensor):
        return Operand(tuple(map(_described, x.shape)), x.dtype, x.device)
    return x.node.pytype(1 if x.node.hint is None else x.node.hint) if isinstance(x, SYMBOLIC) else x
