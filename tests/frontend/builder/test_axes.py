"""What a tensor tells of its axes, and the parts of nvFuser's scheduling that are checked or refused."""

import pytest
import torch
from support import close

from fusion import CacheOp, FusionDefinition, IdMappingMode, LoadStoreOpType, MemoryType, Merge, Split, Val, idm, ops
from fusion import ParallelType as P


@pytest.fixture
def fd():
    with FusionDefinition() as definition:
        yield definition


def chain(fd, length=2, **layout):
    tensors = [fd.define_tensor([6, 8], contiguity=True, **layout)]
    for _ in range(length):
        tensors.append(ops.neg(tensors[-1]))
    fd.add_output(tensors[-1])
    return tensors


def extents(axes):
    return [int(str(axis.extent()).strip("Index()")) for axis in axes]


def test_a_loop_leads_back_to_the_logical_axes(fd):
    *_, y = chain(fd)
    y.merge(0, 1).split(0, 5)
    split = y.axis(0).definition()
    merge = split.input(0).definition()
    assert (type(split), type(merge), merge.outer().definition()) == (Split, Merge, None)
    assert [split.outer(), split.inner()] == y.get_loop_domain() == y.domain().loop
    assert [merge.outer(), merge.inner()] == y.get_logical_domain() == y.get_root_domain()
    assert extents([*y.get_loop_domain(), split.input(0)]) == [10, 5, 48]
    assert isinstance(y.axis(0), Val) and not y.has_root()


def test_the_logical_domain_holds_what_was_reduced_and_the_root_what_was_reshaped(fd):
    flat = ops.reshape(fd.define_tensor([6, 8]), [2, 24])
    fd.add_output(total := ops.sum(flat, [1]))
    total.split(1, 4)
    assert [axis.is_reduction() for axis in total.get_logical_domain()] == [False, True]
    assert flat.has_root() and (extents(flat.get_root_domain()), extents(flat.get_logical_domain())) == (
        [6, 8],
        [2, 24],
    )


def test_a_bounded_replay_leaves_the_rest_alone(fd):
    x, before, bound, inside, y = chain(fd, 4)
    for each in (before, inside):
        each.get_loop_domain()
    y.split(1, 4).split(0, 2).axis(0).parallelize(P.grid_x)
    fd.sched.bounded_transform_backward(y, 2, [bound], propagate_parallel_type=True)
    assert [extents(each.get_loop_domain()) for each in (x, before, bound, inside)] == [[6, 8]] * 3 + [[3, 2, 8]]
    close(*fd.manual_execute([given := torch.randn(6, 8)]), given)


def test_like_transforms_of_mapped_axes_are_mapped(fd):
    (x, y), (_, other) = chain(fd, 1), chain(fd, 1)
    for each in (x, y, other):
        each.merge(0, 1).split(0, 4)
    graph = idm.IdModel(fd.fusion).maybe_build_graph(IdMappingMode.exact)
    are_mapped = graph.disjoint_val_sets().strict_are_mapped
    assert are_mapped(x.axis(0), y.axis(0)) and not are_mapped(x.axis(0), y.axis(1))
    assert not are_mapped(y.axis(1), other.axis(1))
    for pair in zip(y.get_logical_domain(), other.get_logical_domain()):
        graph.map_vals(*pair)
    assert are_mapped(y.axis(1), other.axis(1))


def test_an_allocation_domain_covers_the_tensor_once_and_is_how_an_input_or_an_output_lies(fd):
    x, kept, y = chain(fd, stride_order=[0, 1])
    kept.set_memory_type(MemoryType.shared)
    for tensor, step in ((x, -1), (y, -1)):
        tensor.set_allocation_domain(tensor.get_logical_domain()[::step], True)
        with pytest.raises(RuntimeError, match="not how the tensor lies"):
            tensor.set_allocation_domain(tensor.get_logical_domain()[::-step], True)
    for tensor in (x, kept):
        with pytest.raises(RuntimeError, match="must cover all"):
            tensor.set_allocation_domain([tensor.axis(0)], True)
    with pytest.raises(RuntimeError, match="must not overlap"):
        kept.set_allocation_domain([*kept.get_logical_domain(), *kept.split(1, 4).get_loop_domain()[1:]], True)


@pytest.mark.parametrize(
    ("step", "reason"),
    [
        (lambda fd, x: x.cache_after(LoadStoreOpType.cp_async), "not with LoadStoreOpType.cp_async"),
        (lambda fd, x: x.cache_after(cache_op=CacheOp.streaming), "not with CacheOp.streaming"),
        (lambda fd, x: x.cache_after(cached_uses=x.uses()[:1]), "cannot leave any out"),
        (lambda fd, x: x.cache_after().split(1, 3).swizzle(0, 2), "must be a constant power of two"),
        (lambda fd, x: x.swizzle(1, -1), "swizzled by itself"),
        (lambda fd, x: x.swizzle1d(0, P.mesh_x), "cannot be swizzled"),
        (lambda fd, x: fd.sched.warp_specialize(x, 4, 2, P.block_y), "only GEMM kernels are warp-specialised"),
        (lambda fd, x: idm.IdModel(fd.fusion).maybe_build_graph(IdMappingMode.loop), "only the exact mapping"),
    ],
)
def test_what_cannot_be_done_is_refused(fd, step, reason):
    x, y = chain(fd, 1)
    fd.add_output(ops.add(x, y))
    with pytest.raises(RuntimeError, match=reason):
        step(fd, x)
    x.cache_after(LoadStoreOpType.set, cached_uses=x.uses())
