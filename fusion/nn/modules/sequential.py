"""A list of modules, whose neighbouring fusible operations are compiled together."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, MutableSequence
from typing import Any

from torch import Tensor
from torch.nn import Module

from fusion.nn.modules.base import flattened
from fusion.nn.modules.fuser import run_parts


class Sequential(Module):
    """Runs modules in order, and fuses neighbouring fusible operations.

    Extra inputs go to the operations that take them, in order. With extra outputs, it returns `(output,
    *extra_outputs)`.
    """

    def __init__(self, *modules: Module | Mapping[str, Module]) -> None:
        super().__init__()
        if len(modules) == 1 and isinstance(modules[0], Mapping):
            for name, module in modules[0].items():
                self.add_module(name, module)
        else:
            self.extend(modules)  # type: ignore[arg-type]

    def forward(self, input: Tensor, *extra_inputs: Tensor) -> Any:
        return run_parts("Sequential", flattened(self), input, extra_inputs)

    def __len__(self) -> int:
        return len(self._modules)

    def __iter__(self) -> Iterator[Module]:
        return iter([module for module in self._modules.values() if module is not None])

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return Sequential(dict(self._items()[index]))
        return self._items()[index][1]

    def __setitem__(self, index: int, module: Module) -> None:
        self.add_module(self._items()[index][0], module)

    def __delitem__(self, index: int | slice) -> None:
        names = list(self._modules)
        for name in names[index] if isinstance(index, slice) else [names[index]]:
            del self._modules[name]

    def __add__(self, modules: Iterable[Module]) -> Sequential:
        return Sequential(dict(self._items())).extend(modules)

    def __iadd__(self, modules: Iterable[Module]) -> Sequential:
        return self.extend(modules)

    def append(self, module: Module) -> Sequential:
        return self.insert(len(self), module)

    def extend(self, modules: Iterable[Module]) -> Sequential:
        for module in list(modules):
            self.append(module)
        return self

    def insert(self, index: int, module: Module) -> Sequential:
        """Inserts a module under a new name. The other modules keep their names, and so their keys in a state dict."""
        if not isinstance(module, Module):
            raise TypeError(f"a Sequential holds modules, but was given a {type(module).__name__}")
        items = self._items()
        items.insert(index, (str(max((int(name) + 1 for name, _ in items if name.isdecimal()), default=0)), module))
        self._modules.clear()
        for name, each in items:
            self.add_module(name, each)
        return self

    def pop(self, index: int | slice = -1) -> Any:
        found = self[index]
        del self[index]
        return found

    def _items(self) -> MutableSequence[tuple[str, Module]]:
        return list(zip(self._modules, self, strict=True))
