"""Compiles PyTorch tensor programs into few, fast kernels."""

import importlib as _importlib
import sys as _sys
from types import ModuleType as _Module

from torch.torch_version import TorchVersion as _Version

from fusion import gemm, multidevice
from fusion._version import VERSION as _VERSION
from fusion.frontend import ops, pytorch_utils, schedule
from fusion.frontend.definition import FusionDefinition
from fusion.frontend.dynamo import explain
from fusion.frontend.dynamo import register as _register
from fusion.frontend.executors import FusionExecutorCache, KernelExecutor, LRUCache, LruFusionCache
from fusion.frontend.fusions import Fusion, FusionGuard
from fusion.frontend.handles import TensorView, Val
from fusion.frontend.inputs import compute_tensor_descriptor, define_scalar, define_tensor
from fusion.frontend.profiler import FusionProfile, KernelProfile, PythonProfiler, get_fusion_profile, reset_profiler
from fusion.frontend.scheduling import IterDomain
from fusion.frontend.statements import BroadcastOp, Expr, Merge, ReshapeOp, Split, SqueezeOp, Statement
from fusion.ir import DataType
from fusion.multidevice import DistributedTensor, execute_with_dtensors
from fusion.runtime import stats
from fusion.scheduler.nest import ParallelType
from fusion.scheduler.schedule import MemoryType

__all__ = [
    "BroadcastOp",
    "DataType",
    "DistributedTensor",
    "Expr",
    "Fusion",
    "FusionDefinition",
    "FusionExecutorCache",
    "FusionGuard",
    "FusionProfile",
    "IterDomain",
    "KernelExecutor",
    "KernelProfile",
    "LRUCache",
    "LruFusionCache",
    "MemoryType",
    "Merge",
    "ParallelType",
    "PythonProfiler",
    "ReshapeOp",
    "Split",
    "SqueezeOp",
    "Statement",
    "TensorView",
    "Val",
    "compute_tensor_descriptor",
    "define_scalar",
    "define_tensor",
    "execute_with_dtensors",
    "explain",
    "gemm",
    "get_fusion_profile",
    "multidevice",
    "ops",
    "pytorch_utils",
    "reset_profiler",
    "schedule",
    "stats",
    "version",
]

__version__: str = _Version(_VERSION)

# Programs import these as submodules, as in `from fusion.ops import add`.
_sys.modules.update({"fusion.ops": ops, "fusion.pytorch_utils": pytorch_utils, "fusion.schedule": schedule})

_register()


def version() -> str:
    """A string that compares with other strings as a version number."""
    return __version__


def __getattr__(name: str) -> _Module:
    """`fusion.nn` imports Dynamo, which takes seconds, so it waits until it is asked for."""
    if name != "nn":
        raise AttributeError(f"module 'fusion' has no attribute {name!r}")
    return _importlib.import_module("fusion.nn")
