"""Compiles PyTorch tensor programs into few, fast kernels."""

import sys as _sys

from torch.torch_version import TorchVersion as _Version

from fusion import gemm
from fusion._version import VERSION as _VERSION
from fusion.frontend import ops, pytorch_utils, schedule
from fusion.frontend.definition import FusionDefinition
from fusion.frontend.dynamo import explain
from fusion.frontend.dynamo import register as _register
from fusion.frontend.handles import Statement, TensorView, Val
from fusion.frontend.inputs import compute_tensor_descriptor
from fusion.frontend.scheduling import IterDomain
from fusion.ir import DataType
from fusion.runtime import stats
from fusion.scheduler.nest import ParallelType
from fusion.scheduler.schedule import MemoryType

__all__ = [
    "DataType",
    "FusionDefinition",
    "IterDomain",
    "MemoryType",
    "ParallelType",
    "Statement",
    "TensorView",
    "Val",
    "compute_tensor_descriptor",
    "explain",
    "gemm",
    "ops",
    "pytorch_utils",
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
