"""Reads from tensors' loop domains how they are sharded, and which matmuls overlap with their collectives."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from fusion.distributed.mesh import Mesh
from fusion.distributed.overlap import Overlap
from fusion.distributed.rules import is_matmul
from fusion.distributed.sharding import LocalShape, Shard, Sharding, Sizes
from fusion.frontend.builder.multidevice.meshes import MESH_TYPES, mesh_axis
from fusion.frontend.builder.recording import Recording, TensorVal
from fusion.ir import Graph, Tensor
from fusion.ir.evaluate import Evaluator
from fusion.ir.tensor import Copy, Input, Pointwise
from fusion.runtime.sharded.calls import Annotation, Annotations
from fusion.scheduler.schedule.nest import Axis, Nest, ParallelType, Split


@dataclass(frozen=True)
class LoopDomain:
    """A tensor's loops, with the root axis of each of its dims. A reduced loop belongs to no dim."""

    name: str
    nest: Nest
    dims: Mapping[int, Axis]

    @staticmethod
    def of(handle: TensorVal) -> LoopDomain:
        placement = handle._scheduled_as
        if placement is None:
            return LoopDomain(repr(handle), Nest.over(), {})
        # With `keepdim`, the result has a dim for each root.
        roots = placement.nest.roots if handle.ndim > len(placement.dims) else placement.dims
        return LoopDomain(repr(handle), placement.nest, {dim: x for dim, x in enumerate(roots) if x in placement.dims})

    def bound_to(self, binding: ParallelType) -> tuple[int, Axis] | None:
        """The dim and the loop axis that are bound to `binding`, if there are any."""
        loops = self.nest.bound_to(binding)
        found = [(dim, x) for x in loops for dim, root in self.dims.items() if x in self.nest.descendants(root)]
        if len(loops) > 1:
            raise RuntimeError(f"{self.name} has {len(loops)} axes bound to {binding.name}, but can have only one")
        if found and found[0][1] not in self._leaves(self.dims[found[0][0]]):
            raise RuntimeError(f"{self.name} has a merged axis bound to {binding.name}; reshape the tensor instead")
        return found[0] if found else None

    def outline(self, mesh: Mesh) -> Sharding:
        """Which dim is sharded along each dim of the mesh. Unlike `sharding`, it needs no sizes."""
        sharding = Sharding.whole(mesh)
        for binding in MESH_TYPES:
            axis, found = mesh_axis(mesh, binding), self.bound_to(binding)
            if axis is None and self.nest.bound_to(binding):
                raise RuntimeError(f"{self.name} has an axis bound to {binding.name}, but {mesh} has no such dim")
            if axis is not None and found is not None:
                sharding = sharding.placed([axis], Shard(found[0]))
        return sharding

    def sharding(self, mesh: Mesh, shape: Sizes) -> Sharding:
        """The full sharding of a tensor of this `shape`, checked against the sizes of the mesh.

        The loops outside a mesh-bound loop make its shard strided, unless an earlier dim of the mesh has sharded them.
        """
        sharding, local_shape, sharded = self.outline(mesh), LocalShape(shape), set()
        for axis, shard in sharding.shards.items():
            binding, parts = MESH_TYPES[mesh.ndim - 1 - axis], mesh.shape[axis]
            (loop,), root = self.nest.bound_to(binding), self.dims[shard.dim]
            extent, leaves = self.extents(shard.dim, shape), self._leaves(root)
            outside = (extent(x.extent) for x in leaves[: leaves.index(loop)] if x not in sharded)
            shard = Shard(shard.dim, math.prod(outside) or 1)
            if loop != root and extent(loop.extent) != parts:
                raise RuntimeError(
                    f"{self.name} has an axis of extent {extent(loop.extent)} bound to {binding.name}, "
                    f"along which {mesh} has {parts} ranks"
                )
            if not local_shape.fits(shard, parts) or not all(_is_chunked(each, extent) for each in self._splits(root)):
                raise RuntimeError(
                    f"the splits of {self.name} do not divide dim {shard.dim}, of size {shape[shard.dim]}"
                )
            sharding, local_shape = sharding.placed([axis], shard), local_shape.cut(shard, parts)
            sharded.add(loop)
        return sharding

    def extents(self, dim: int, shape: Sizes) -> Evaluator:
        """An evaluator for the extents of the loops that were made from `dim`."""
        return Evaluator({self.dims[dim].extent: shape[dim]})

    def _split_of(self, axis: Axis) -> Split | None:
        return next((each for each in self.nest.transforms if isinstance(each, Split) and each.whole == axis), None)

    def _leaves(self, axis: Axis) -> list[Axis]:
        """The axes that splits have made from `axis`, outermost first. It stops at a merge."""
        split = self._split_of(axis)
        return [axis] if split is None else [*self._leaves(split.outer), *self._leaves(split.inner)]

    def _splits(self, axis: Axis) -> Iterator[Split]:
        """The splits that lead from `axis` to a loop that is bound to the mesh."""
        if (split := self._split_of(axis)) and set(self.nest.bound_to(*MESH_TYPES)).intersection(self._leaves(axis)):
            yield from (split, *self._splits(split.outer), *self._splits(split.inner))


def _is_chunked(split: Split, extent: Evaluator) -> bool:
    """True if the split cuts as `torch.chunk` does. An inner split that does not divide its axis may not."""
    whole, outer, inner = extent.all(x.extent for x in (split.whole, split.outer, split.inner))
    return not whole or inner == -(-whole // outer)


def is_sharded(recording: Recording) -> bool:
    """True if any tensor has a mesh, or an axis that is bound to one."""
    bound = (x._scheduled_as.nest.bound_to(*MESH_TYPES) for x in recording.meshes if x._scheduled_as is not None)
    return any(mesh is not None for mesh in recording.meshes.values()) or any(bound)


def read_annotations(recording: Recording, graph: Graph) -> Annotations:
    """The shardings and overlaps that the user asked for. A tensor with no mesh takes that of its operands."""
    # Where two handles have one value, the one with a mesh comes last and wins.
    handles = sorted(recording.meshes.items(), key=lambda each: each[1] is not None)
    domains = {x: (LoopDomain.of(handle), mesh) for handle, mesh in handles for x in _values(handle, graph)}
    meshes: dict[Tensor, Mesh | None] = {}
    tensors, streamed = {}, {}
    for x in graph.nodes:
        domain, mesh = domains.get(x, (None, None))
        meshes[x] = mesh or next(filter(None, map(meshes.get, x.tensors)), None)
        if domain is None:
            continue
        if mesh is not None or domain.nest.bound_to(*MESH_TYPES):
            if (tensor_mesh := meshes[x]) is None:
                raise RuntimeError(f"{domain.name} has an axis bound to a mesh, but no mesh: call set_device_mesh")
            tensors[x] = Annotation(domain.outline(tensor_mesh), functools.partial(_sharding, x, domain, tensor_mesh))
        if domain.bound_to(ParallelType.stream) and (matmul := _matmul_behind(x)) is not None:
            streamed[matmul] = domain
    return Annotations(tensors, functools.partial(_overlaps, streamed))


def _values(handle: TensorVal, graph: Graph) -> list[Tensor]:
    """The IR values of a handle. For a complex or FP4 one, they are its parts or the input that holds them."""
    if isinstance(handle._stored, Input):
        return [handle._stored]
    parts = [each._value for each in handle._parts or [handle]]
    return [x for x in parts if isinstance(x, Tensor) and x in graph.users]


def _sharding(x: Tensor, domain: LoopDomain, mesh: Mesh, sizes: Evaluator) -> Sharding:
    return domain.sharding(mesh, sizes.all(x.shape))


def _overlaps(streamed: Mapping[Tensor, LoopDomain], sizes: Evaluator) -> dict[Tensor, Overlap]:
    found = ((x, domain, domain.bound_to(ParallelType.stream)) for x, domain in streamed.items())
    return {
        x: Overlap(loop[0], domain.extents(loop[0], sizes.all(x.shape))(loop[1].extent))
        for x, domain, loop in found
        if loop is not None
    }


def _matmul_behind(x: Tensor) -> Tensor | None:
    """The nearest matmul that `x` is an elementwise function of."""
    queue = [x]
    for each in queue:
        if is_matmul(each):
            return each
        if isinstance(each, Pointwise | Copy):
            queue += [operand for operand in each.tensors if operand not in queue]
    return None
