import pytest
import torch
import torch.nn.functional as F

from fusion import DataType, ops


def computed(op):
    """`op` between two computations, so that it becomes index arithmetic and not a view of an input."""
    return lambda x, *rest: ops.neg(op(ops.neg(x), *rest))


@pytest.mark.parametrize("wrap", [lambda op: op, computed], ids=["of an input", "in a kernel"])
def test_views(check, wrap):
    cases = {
        "broadcast": (lambda x: ops.broadcast(x, [True, False, False, True, False]), lambda x: x[None, :, :, None]),
        "broadcast_in_dim": (
            lambda x: ops.broadcast_in_dim(x, [x.size(0), 2, 3, -1], [3, 0, 1]),
            lambda x: x[:, :, None].expand(-1, 2, 3, -1),
        ),
        "expand": (lambda x: ops.expand(x, [2, -1, x.size(0), -1]), lambda x: x.expand(2, -1, len(x), -1)),
        "squeeze": (lambda x: ops.squeeze(x, [-2]), lambda x: x[:, 0]),
        "squeeze nothing": (lambda x: ops.squeeze(x, []), torch.clone),
        "squeeze expanded": (lambda x: ops.squeeze(ops.expand(x, [-1, 5, -1]), [1], True), lambda x: x[:, 0]),
        "flatten": (lambda x: ops.reshape(x, [-1]), torch.flatten),
        "split": (lambda x: ops.reshape(x, [x.size(0), 2, -1]), lambda x: x.reshape(len(x), 2, -1)),
        "permute": (lambda x: ops.permute(x, [-1, 0, 1]), lambda x: x.permute(2, 0, 1)),
        "slice": (lambda x: ops.slice(x, [1, 0, 2], [3, 1, 99]), lambda x: x[1:3, :, 2:]),
        "slice past the end": (lambda x: ops.slice(x, [50, 0, 0], [60, 1, 3], [1, 1, 1]), lambda x: x[50:60, :, :3]),
        "slice by hand": (
            lambda x: ops.slice(x, [1, 0, 0], x.shape(), manual_normalization=True),
            lambda x: x[1:],
        ),
    }
    cases = {name: (wrap(op), reference) for name, (op, reference) in cases.items()}
    check(cases, torch.randn(4, 1, 6), also=[[torch.randn(2, 1, 10)]])


def test_run_time_slice_bounds_wrap_and_clamp(check):
    cases = {"slice": (computed(lambda x, start, end: ops.slice(x, [start], [end])), lambda x, a, b: x[a:b])}
    x = torch.randn(9)
    check(cases, x, 2, 7, also=[(x, -4, -1), (x, -20, 20), (x, 6, 3)])


def test_run_time_shapes(check):
    cases = {
        "reshape": (lambda x, a, b: ops.reshape(x, [a, b]), lambda x, a, b: x.reshape(a, b)),
        "inferred": (lambda x, a, b: ops.reshape(x, [-1, a]), lambda x, a, b: x.reshape(-1, a)),
        "expand": (lambda x, a, b: ops.expand(x, [b, -1]), lambda x, a, b: x.expand(b, -1)),
        "pad": (lambda x, a, b: ops.pad(x, [a, ops.neg(b)]), lambda x, a, b: F.pad(x, [a, -b])),
    }
    check(cases, torch.randn(12), 3, 4, also=[(torch.randn(10), 10, 1)])


def test_reshape_of_an_empty_tensor(check):
    check({"reshape": (lambda x: ops.reshape(x, [3, -1, 2]), lambda x: x.reshape(3, 0, 2))}, torch.empty(0, 6))


def test_pad_cat_and_triu(check):
    def padded_by_hand(x, y):
        return ops.cat([ops.pad(x, [0, y.size(1)]), ops.pad(y, [x.size(1), 0])], 1, manual_padding=True)

    cases = {
        "pad": (lambda x, y: ops.pad(x, [1, 2]), lambda x, y: F.pad(x, [1, 2])),
        "pad and crop": (
            lambda x, y: ops.pad(x, [-1, 2, 3, -2], 1.5),
            lambda x, y: F.pad(x, [-1, 2, 3, -2], value=1.5),
        ),
        "cat": (lambda x, y: ops.cat([x, y, x], -1), lambda x, y: torch.cat([x, y, x], -1)),
        "cat rows": (lambda x, y: ops.cat([x, ops.neg(x)]), lambda x, y: torch.cat([x, -x])),
        "cat one": (lambda x, y: ops.cat([y]), lambda x, y: y),
        "cat by hand": (padded_by_hand, lambda x, y: torch.cat([x, y], 1)),
        "triu": (lambda x, y: ops.triu(x), lambda x, y: x.triu()),
        "triu below": (
            lambda x, y: ops.triu(ops.expand(x, [2, -1, -1]), -1),
            lambda x, y: x.expand(2, -1, -1).triu(-1),
        ),
    }
    check(cases, torch.randn(4, 5), torch.randn(4, 3))


def test_stride_order_sets_the_layout(backend, define):
    x = torch.randn(2, 3, 4, 5)
    (out,) = backend.run(define(lambda x: [ops.stride_order(x, [3, 0, 2, 1])], x), [x])
    assert out.equal(x)
    assert out.stride() == x.contiguous(memory_format=torch.channels_last).stride()


def test_segment_set_ends_a_kernel(backend, define):
    x = torch.randn(20)
    fd = define(lambda x: [ops.abs(ops.segment_set(ops.neg(x)))], x)
    assert backend.run(fd, [x])[0].equal(x.abs())
    if backend.generates_kernels:
        assert len(fd.explain([backend.move(x)]).kernels) == 2


def test_ranks_and_unit_dims_broadcast(check):
    cases = {"add": (lambda a, b, c: ops.add(ops.mul(a, b), c), lambda a, b, c: a * b + c)}
    check(cases, torch.randn(3, 1, 5), torch.randn(4, 1), torch.randn(()))


def test_a_computed_extent_stretches_when_it_is_one(check):
    def head(x, length):
        return ops.slice(x, [0], [length])

    cases = {
        "to an input": (lambda x, a, b: ops.add(head(x, a), x), lambda x, a, b: x[:a] + x),
        "to another": (lambda x, a, b: ops.add(head(x, a), head(x, b)), lambda x, a, b: x[:a] + x[:b]),
    }
    x = torch.randn(6)
    check(cases, x, 1, 4, also=[(x, 6, 1), (x, 6, 6)])


def test_a_chain_of_computed_extents_stays_small(fd):
    x, y = (ops.reshape(fd.define_tensor([-1, -1]), [-1]) for _ in range(2))
    total = ops.add(x, y)
    extent = str(total.size(0))
    for _ in range(10):
        total = ops.add(ops.add(total, x), y)
    assert str(total.size(0)) == extent


def test_expansion_is_tracked_through_ops(fd):
    x = ops.expand(fd.define_tensor([1, -1]), [5, -1])
    moved = ops.permute(ops.add(ops.cast(x, DataType.Half), fd.define_tensor([-1])), [1, 0])
    assert ops.squeeze(moved, [1], squeeze_expanded=True).ndim == 1
    with pytest.raises(RuntimeError, match="dim 0 must be a broadcast dim of size 1, but has size 5"):
        ops.squeeze(ops.add(x, fd.define_tensor([5, -1])), [0], squeeze_expanded=True)


def test_factories(check):
    cases = {
        "full": (lambda n, v: ops.full([n, 2], v, DataType.Half), lambda n, v: torch.full([n, 2], v)),
        "full casts": (lambda n, v: ops.full([], 2.75, DataType.Int32), lambda n, v: torch.tensor(2)),
        "iota": (lambda n, v: ops.iota(n), lambda n, v: torch.arange(n)),
        "iota down": (lambda n, v: ops.iota(n, 3, -2, DataType.Int32), lambda n, v: 3 - 2 * torch.arange(n)),
        "iota of floats": (lambda n, v: ops.iota(n, v, 0.25, DataType.BFloat16), lambda n, v: v + torch.arange(n) / 4),
        "wide steps": (lambda n, v: ops.iota(n, step=10**9), lambda n, v: torch.arange(n) * 10**9),
    }
    check(cases, 7, 1.5, also=[(0, -2.0)])
