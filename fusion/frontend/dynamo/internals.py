"""All that this front end takes from torch's private modules. A back end has no public way to any of it."""

import importlib
import sys
import types
from contextlib import AbstractContextManager
from typing import Any

from torch import fx
from torch._decomp import core_aten_decompositions, get_decompositions
from torch._dynamo import config as dynamo_config
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.compile_utils import fx_graph_cse
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._guards import TracingContext
from torch._ops import OpOverload
from torch.utils._sympy.printers import PythonPrinter

__all__ = [
    "OpOverload",
    "PythonPrinter",
    "TracingContext",
    "aot_autograd",
    "core_aten_decompositions",
    "cuda_graph_trees",
    "first_uncapturable",
    "fx_graph_cse",
    "get_decompositions",
    "min_cut_rematerialization_partition",
    "placeholder_info",
    "without_recompile_limit",
]


def without_recompile_limit() -> AbstractContextManager[None]:
    """Past its limit, Dynamo would run a function without showing it to the back end."""
    return dynamo_config.patch(recompile_limit=sys.maxsize, accumulated_recompile_limit=sys.maxsize)


def cuda_graph_trees() -> Any:
    """Imported on demand, as it brings much of Inductor with it."""
    return importlib.import_module("torch._inductor.cudagraph_trees")


def first_uncapturable(graph: fx.Graph) -> fx.Node | None:
    found: fx.Node | None = importlib.import_module("torch._inductor.utils").get_first_incompatible_cudagraph_node(
        types.SimpleNamespace(graph=graph)
    )
    return found


def placeholder_info(graph: fx.Graph) -> tuple[Any, ...]:
    return tuple(importlib.import_module("torch._inductor.cudagraph_utils").get_placeholder_info(graph))
