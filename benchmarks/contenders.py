"""The compilers and libraries that run the cases. Each is imported only when it is first used."""

import contextlib
import importlib
import importlib.metadata
import os
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from benchmarks.cases import Case
from benchmarks.families.base import Family
from benchmarks.timing import Run


@dataclass(frozen=True)
class Program:
    run: Run
    definition: Any = None


class Contender:
    # Whether the first call on a case compiles it from nothing, given fresh caches.
    has_cold_time = False

    def load(self) -> str:
        """Imports the contender and returns its version."""
        return str(torch.__version__)

    def has(self, case: Case) -> bool:
        return True

    def program(self, family: Family, inputs: Sequence[Tensor]) -> Program:
        raise NotImplementedError

    def fresh_caches(self, root: str) -> contextlib.AbstractContextManager[object]:
        """Keeps a compile from finding anything that an earlier case left."""
        return contextlib.nullcontext()

    def compiles(self) -> int | None:
        """How many kernels this process has compiled, if the contender tells."""
        return None

    def describe(self, program: Program, inputs: Sequence[Tensor]) -> dict[str, object]:
        return {}


class Eager(Contender):
    def program(self, family: Family, inputs: Sequence[Tensor]) -> Program:
        return Program(lambda inputs: family.formula(*inputs))


class Inductor(Contender):
    has_cold_time = True

    def program(self, family: Family, inputs: Sequence[Tensor]) -> Program:
        # Cases of one family share a code object: without this, they would add up to Dynamo's recompile limit.
        torch.compiler.reset()
        compiled = torch.compile(family.formula, fullgraph=True, dynamic=False)
        return Program(lambda inputs: compiled(*inputs))

    def fresh_caches(self, root: str) -> contextlib.AbstractContextManager[object]:
        from torch._inductor.utils import fresh_cache

        return fresh_cache(dir=root, delete=False)


class NvFuser(Contender):
    """nvFuser, which needs no `fresh_caches`: its disk cache is off, and its others belong to one definition."""

    has_cold_time = True

    def load(self) -> str:
        self.module = importlib.import_module("nvfuser_direct")
        return str(self.module.__version__)

    def program(self, family: Family, inputs: Sequence[Tensor]) -> Program:
        fd = family.definition(self.module, inputs)
        return Program(fd.execute, fd)


class Liger(Contender):
    def load(self) -> str:
        importlib.import_module("liger_kernel.ops")
        return importlib.metadata.version("liger_kernel")

    def has(self, case: Case) -> bool:
        return case.family.liger is not None and case.sizes[-1] <= case.family.liger_max_width

    def program(self, family: Family, inputs: Sequence[Tensor]) -> Program:
        return Program(lambda inputs: family.liger(*inputs))


class Fusion(Contender):
    def __init__(self, backend: str | None) -> None:
        self.backend = backend
        self.has_cold_time = backend != "nvfuser"

    def load(self) -> str:
        self.module = importlib.import_module("fusion")
        return importlib.import_module("fusion._version").VERSION

    def program(self, family: Family, inputs: Sequence[Tensor]) -> Program:
        fd = family.definition(self.module, inputs, backend=self.backend)
        return Program(fd.execute, fd)

    @contextlib.contextmanager
    def fresh_caches(self, root: str) -> Iterator[None]:
        with mock.patch.dict(os.environ, FUSION_CACHE_DIR=tempfile.mkdtemp(dir=root)):
            yield

    def compiles(self) -> int | None:
        return self.module.stats().compiled

    def describe(self, program: Program, inputs: Sequence[Tensor]) -> dict[str, object]:
        if self.backend == "nvfuser":
            return {}
        report = program.definition.explain(inputs)
        return {
            "schedulers": [kernel.scheduler for kernel in report.kernels],
            "kernels": len(report.kernels),
            "fallbacks": [fallback.op for fallback in report.fallbacks],
        }


def contenders(backend: str | None = None) -> dict[str, Contender]:
    """Every contender by name. `backend` is the one that `fusion` uses."""
    return {
        "fusion": Fusion(backend),
        "eager": Eager(),
        "inductor": Inductor(),
        "nvfuser": NvFuser(),
        "liger": Liger(),
        "fusion-nvfuser": Fusion("nvfuser"),
    }
