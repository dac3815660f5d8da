"""Compiles PyTorch tensor programs into few, fast kernels."""

import importlib as _importlib
import sys as _sys
from types import ModuleType as _Module

from torch.torch_version import TorchVersion as _Version

from fusion import gemm, multidevice, nvfuser_direct_version
from fusion._version import VERSION as _VERSION
from fusion.aliases import alias
from fusion.frontend.builder import idm, ops, pytorch_utils, schedule
from fusion.frontend.builder.definition import FusionDefinition
from fusion.frontend.builder.execution.executors import FusionExecutorCache, LRUCache, LruFusionCache
from fusion.frontend.builder.execution.kernel_executor import KernelExecutor
from fusion.frontend.builder.execution.profiler import (
    FusionProfile,
    KernelProfile,
    PythonProfiler,
    get_fusion_profile,
    reset_profiler,
)
from fusion.frontend.builder.fusions import Fusion, FusionGuard
from fusion.frontend.builder.handles import TensorView, Val
from fusion.frontend.builder.idm import IdMappingMode
from fusion.frontend.builder.inputs import compute_tensor_descriptor, define_scalar, define_tensor
from fusion.frontend.builder.multidevice.communicator import CommunicatorBackend
from fusion.frontend.builder.scheduling.params import (
    CompileParams,
    GemmTile,
    HeuristicParams,
    LaunchParams,
    MatmulParams,
    PointwiseParams,
    ReductionParams,
)
from fusion.frontend.builder.scheduling.schedulable import CacheOp, IterDomain, LoadStoreOpType, TensorDomain
from fusion.frontend.builder.statements import BroadcastOp, Expr, Merge, ReshapeOp, Split, SqueezeOp, Statement
from fusion.frontend.dynamo import explain
from fusion.frontend.dynamo import register as _register
from fusion.ir import DataType
from fusion.multidevice import DistributedTensor, execute_with_dtensors
from fusion.runtime import stats
from fusion.scheduler.schedule.buffers import MemoryType
from fusion.scheduler.schedule.manual.tuning import SchedulerType
from fusion.scheduler.schedule.nest import ParallelType

__all__ = [
    "BroadcastOp",
    "CacheOp",
    "CommunicatorBackend",
    "CompileParams",
    "DataType",
    "DistributedTensor",
    "Expr",
    "Fusion",
    "FusionDefinition",
    "FusionExecutorCache",
    "FusionGuard",
    "FusionProfile",
    "GemmTile",
    "HeuristicParams",
    "IdMappingMode",
    "IterDomain",
    "KernelExecutor",
    "KernelProfile",
    "LRUCache",
    "LaunchParams",
    "LoadStoreOpType",
    "LruFusionCache",
    "MatmulParams",
    "MemoryType",
    "Merge",
    "ParallelType",
    "PointwiseParams",
    "PythonProfiler",
    "ReductionParams",
    "ReshapeOp",
    "SchedulerType",
    "Split",
    "SqueezeOp",
    "Statement",
    "TensorDomain",
    "TensorView",
    "Val",
    "alias",
    "compute_tensor_descriptor",
    "define_scalar",
    "define_tensor",
    "execute_with_dtensors",
    "explain",
    "gemm",
    "get_fusion_profile",
    "idm",
    "multidevice",
    "nvfuser_direct_version",
    "ops",
    "pytorch_utils",
    "reset_profiler",
    "schedule",
    "stats",
    "version",
]

__version__: str = _Version(_VERSION)

# Programs import these as submodules, as in `from fusion.ops import add`.
_sys.modules.update({f"fusion.{name}": globals()[name] for name in ("idm", "ops", "pytorch_utils", "schedule")})

_register()


def version() -> str:
    """A string that compares with other strings as a version number."""
    return __version__


def __getattr__(name: str) -> _Module:
    """`fusion.nn` imports Dynamo, which takes seconds, so it waits until it is asked for."""
    if name != "nn":
        raise AttributeError(f"module 'fusion' has no attribute {name!r}")
    return _importlib.import_module("fusion.nn")
