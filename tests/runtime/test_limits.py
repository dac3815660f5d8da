"""Programs far larger than a model's still compile, and those past the limits are refused before any planning."""

import pytest
import torch
from support import close

from fusion import DataType, FusionDefinition, ops
from fusion.ir import limits


def test_a_chain_of_ten_thousand_ops():
    with FusionDefinition(backend="cpu") as fd:
        x = first = fd.define_tensor([-1], contiguity=True, dtype=DataType.Int)
        for _ in range(5_000):
            x = ops.add(ops.neg(x), first)
        fd.add_output(x)
    x = torch.arange(37)
    assert fd.execute([x])[0].equal(x) and repr(fd).count("\n") == 10_003


def test_a_long_chain_of_scalars_that_are_each_used_twice():
    with FusionDefinition(backend="cpu") as fd:
        x = fd.define_scalar()
        for _ in range(1_001):
            x = ops.sub(ops.mul(x, x), 1.0)
        fd.add_output(ops.full([2], x, DataType.Double))
    assert fd.execute([0.0])[0].tolist() == [-1, -1]
    assert len(str(fd.explain([0.0]))) < 200_000


def test_a_long_chain_of_reshapes_that_do_not_cancel():
    x = expected = torch.arange(6 * 10).view(6, 10)
    with FusionDefinition(backend="cpu") as fd:
        y = fd.from_pytorch(x)
        for _ in range(500):
            y, expected = ops.reshape(ops.permute(y, [1, 0]), y.shape()), expected.T.reshape(6, 10)
        fd.add_output(y)
    assert fd.execute([x])[0].equal(expected)


def test_hundreds_of_inputs():
    inputs = list(torch.randn(300, 3, 8))
    with FusionDefinition(backend="cpu") as fd:
        total, *others = handles = [fd.from_pytorch(x) for x in inputs]
        for x in others:
            total = ops.add(total, x)
        fd.add_output(total)
        fd.add_output(ops.cat(handles, 1))
    total, joined = fd.execute(inputs)
    close(total, torch.stack(inputs).double().sum(0), scale=17)
    assert joined.equal(torch.cat(inputs, 1))


def test_the_highest_rank_and_one_more():
    x = torch.randn([2, 1, 1, 1] * (limits.MAX_RANK // 4)).permute(*reversed(range(limits.MAX_RANK)))
    with FusionDefinition(backend="cpu") as fd:
        y = fd.define_tensor([-1] * x.ndim)
        fd.add_output(ops.sum(y, [3, 11]))
        with pytest.raises(RuntimeError, match="broadcast: the tensor has 33 dims, but fusion's limit is 32"):
            ops.broadcast(y, [True, *[False] * x.ndim])
    close(*fd.execute([x]), x.double().sum((3, 11)))


def test_too_many_inputs_and_calls_are_refused_as_they_are_recorded(monkeypatch):
    with FusionDefinition() as fd, pytest.raises(RuntimeError, match="10,001 inputs, but fusion's limit is 10,000"):
        fd.define_vector(10**9)
    monkeypatch.setattr("fusion.frontend.builder.recording.MAX_VALUES", 100)
    with FusionDefinition() as fd, pytest.raises(RuntimeError, match="neg: the definition has 101 calls"):
        x = fd.define_tensor([2])
        while True:
            x = ops.neg(x)


def test_torch_compile_runs_a_graph_past_the_limits_in_aten():
    torch.compiler.reset()
    x = torch.randn([1] * 39 + [3])
    with pytest.warns(RuntimeWarning, match="a tensor has 40 dims, but fusion's limit is 32"):
        close(torch.compile(lambda x: x * 2 + 1, backend="fusion")(x), x * 2 + 1)
