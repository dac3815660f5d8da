"""The parameters of a launch, of a compilation and of an automatic scheduler, under nvFuser's names."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import Field, dataclass, field, fields, is_dataclass
from typing import Any

import torch

from fusion.frontend.builder.literals import as_flag, as_int, wrong_type
from fusion.ir import DataType
from fusion.scheduler.schedule.manual.tuning import Knobs, SchedulerType, Tuning
from fusion.scheduler.schedule.nest import ScheduleError


@dataclass(slots=True)
class LaunchParams:
    """The extents of a grid and a block. An extent of -1 is unconstrained."""

    gdimx: int = -1
    gdimy: int = -1
    gdimz: int = -1
    bdimx: int = -1
    bdimy: int = -1
    bdimz: int = -1


@dataclass(slots=True, kw_only=True)
class CompileParams:
    """nvFuser's compile options. `device` is as in `execute`. `index_type` and `maxrregcount` cannot be set."""

    index_type: DataType | None = None
    maxrregcount: int = 255
    enable_magic_zero: bool = True
    enable_ptxas_verbose: bool = False
    device: int | str | torch.device | None = None
    include_paths: list[str] = field(default_factory=list)


def expect_default_compilation(params: CompileParams | None) -> None:
    """Refuses the options that would change a kernel. The others serve parts of nvFuser with no counterpart here."""
    if params is not None and (params.index_type not in (None, DataType.Null) or params.maxrregcount != 255):
        raise ScheduleError("index_type and maxrregcount cannot be set: the sizes and the schedule decide them")


def device_of(params: CompileParams | None) -> int | str | torch.device | None:
    return None if params is None else params.device


@dataclass(slots=True)
class HeuristicParams:
    """The parameters that a scheduler chose. An edited field holds at any size, and the others are chosen anew."""

    _kind: SchedulerType
    lparams: LaunchParams = field(default_factory=LaunchParams)
    cparams: CompileParams = field(default_factory=CompileParams)
    _chosen: dict[str, int] = field(default_factory=dict, repr=False, compare=False)
    """The value of each parameter before the user's edits."""

    @property
    def scheduler_type(self) -> SchedulerType:
        return self._kind

    def hash(self) -> int:
        return hash((self._kind, *self._values()))

    def _leaves(self) -> Iterator[tuple[str, object, str]]:
        """Each parameter's name, and the object and attribute that hold it."""
        yield from _leaves(self, fields(self)[len(fields(HeuristicParams)) :])
        yield from _leaves(self.lparams, fields(LaunchParams))

    def _values(self) -> Iterator[tuple[str, Any]]:
        return ((name, getattr(owner, attribute)) for name, owner, attribute in self._leaves())

    def _start_from(self, chosen: Knobs) -> None:
        """Sets the fields to the scheduler's choices, and remembers those to detect edits."""
        for name, owner, attribute in self._leaves():
            setattr(owner, attribute, chosen.get(name, getattr(owner, attribute)))
        self._chosen = dict(self._values())

    def _tuning(self) -> Tuning:
        """The scheduler, and the fields that differ from what it chose."""
        expect_default_compilation(self.cparams)
        checks = ((name, as_flag if isinstance(self._chosen[name], bool) else as_int, x) for name, x in self._values())
        return Tuning(self._kind, tuple((name, x) for name, check, x in checks if check(x, name) != self._chosen[name]))


@dataclass(slots=True)
class PointwiseParams(HeuristicParams):
    """The parameters of the pointwise scheduler."""

    vectorization_factor: int = 1
    unroll_factor_inner: int = 1
    unroll_factor_outer: int = 1
    break_point: int = 0
    split_block: bool = False
    split_grid_y_dim: bool = False
    flip_grid_binding: bool = False


@dataclass(slots=True)
class ReductionParams(HeuristicParams):
    """The parameters of the inner and outer schedulers."""

    fastest_dim: bool = True
    persistent_kernel: bool = False
    vectorize_inner_reduction: bool = False
    unroll_factor_inner_reduction: int = 1
    batches_per_block_inner_reduction: int = 1
    vectorize_iter_dom: bool = False
    unroll_factor_iter_dom: int = 1


@dataclass(slots=True)
class GemmTile:
    """The rows and columns of an output tile."""

    m: int = 0
    n: int = 0


@dataclass(slots=True)
class TileSizes:
    cta_tile: GemmTile = field(default_factory=GemmTile)


@dataclass(slots=True)
class ClusterDims:
    x: int = 1
    y: int = 1


@dataclass(slots=True)
class CircularBufferOptions:
    smem_circular_buffer_stage: int = 0


@dataclass(slots=True)
class MatmulParams(HeuristicParams):
    """The parameters of the GEMM scheduler."""

    tile_sizes: TileSizes = field(default_factory=TileSizes)
    cluster_dims: ClusterDims = field(default_factory=ClusterDims)
    splitk_factor: int = 1
    circular_buffer_options: CircularBufferOptions = field(default_factory=CircularBufferOptions)


def _leaves(owner: object, own: Iterable[Field[Any]], prefix: str = "") -> Iterator[tuple[str, object, str]]:
    for each in own:
        if is_dataclass(value := getattr(owner, each.name)):
            yield from _leaves(value, fields(value), f"{prefix}{each.name}.")
        else:
            yield prefix + each.name, owner, each.name


def as_params(params: object) -> HeuristicParams:
    if not isinstance(params, HeuristicParams) or not params._chosen:
        raise wrong_type("heuristic_params", "a result of compute_heuristics or schedule", params)
    return params
