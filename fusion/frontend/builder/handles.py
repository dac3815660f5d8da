"""The handles that builder calls take and return: `Val` for a scalar, and `TensorView` for a tensor."""

from __future__ import annotations

from dataclasses import replace

from fusion.distributed.rules import is_matmul
from fusion.frontend.builder.multidevice.meshes import DeviceMesh, as_mesh
from fusion.frontend.builder.recording import Val, current, recorded
from fusion.frontend.builder.scheduling.schedulable import Schedulable
from fusion.ir import Scalar, Tensor
from fusion.ir.ops import REDUCTIONS
from fusion.ir.scalar import symbol
from fusion.ir.tensor import Copy, Reduce
from fusion.scheduler.schedule.manual.tensors import Placement
from fusion.scheduler.schedule.nest import Axis, Loop, Nest, ScheduleError

__all__ = ["TensorView", "Val"]


class TensorView(Schedulable):
    """A tensor of one definition.

    Its shape and type come from `TensorVal`, and its scheduling methods from `Schedulable`. This class adds the device
    mesh.
    """

    @recorded
    def set_device_mesh(self, mesh: DeviceMesh) -> None:
        """Puts the tensor on these ranks. It is sharded along each mesh-bound axis, and otherwise replicated."""
        if current() is not self._recording:
            raise RuntimeError("the tensor belongs to another definition")
        meshes, is_empty = self._recording.meshes, not as_mesh(mesh).size
        is_cache_or_rfactor = self._scheduled_as is not None and self not in meshes
        if not is_cache_or_rfactor:
            meshes[self] = None if is_empty else mesh
        elif not self._placement().reduces:  # The partial result of an `rfactor` lies where its operands do.
            raise RuntimeError("a cache cannot have a mesh of its own; reshard with ops.set")

    def _placement(self) -> Placement:
        """The tensor's schedule. In a program with a mesh, a tensor has one even if no output needs it yet."""
        if self._scheduled_as is None:
            meshes = self._recording.meshes
            meshes.setdefault(self)
            try:
                placement = super()._placement()
            except ScheduleError:
                if not any(meshes.values()):
                    raise
                placement = _detached_placement(
                    self._value, self._made_by in REDUCTIONS, f"tensor{len(self._recording.calls)}"
                )
            if is_matmul(placement.value) and not placement.reduces:
                _add_k_loop(placement)
            self._scheduled_as = placement
        return self._scheduled_as


def _detached_placement(x: Tensor, is_reduction: bool, name: str) -> Placement:
    """A placement for a tensor that is not yet in the graph, with root axes that no other tensor shares."""
    while is_reduction and x.tensors and not isinstance(x, Reduce | Copy):
        x = x.source
    whole, reduced = (x.source, x.dims) if is_reduction and isinstance(x, Reduce) else (x, ())
    roots = [_root(f"{name}.dim{dim}", extent) for dim, extent in enumerate(whole.shape)]
    dims = tuple(root for dim, root in enumerate(roots) if dim not in reduced)
    return Placement(x, dims, Nest.over(*roots), frozenset(roots) - set(dims))


def _add_k_loop(placement: Placement) -> None:
    """Gives a matmul a last, reduced axis along K, as it has in nvFuser, so that K can be sharded."""
    k, nest = _root("contracted", placement.value.source.shape[-1]), placement.nest
    placement.nest = replace(nest, roots=(*nest.roots, k), loops=(*nest.loops, Loop(k)))
    placement.reduces = frozenset([k])


def _root(name: str, extent: Scalar) -> Axis:
    return Axis(name, extent if extent.is_constant else symbol(f"{name}.extent", low=0))
