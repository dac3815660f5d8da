import importlib
import threading

import pytest
import torch
from fusion.pytorch_utils import python_scalar_to_nvfuser_dtype, torch_dtype_to_nvfuser_dtype
from support import close

import fusion
from fusion import DataType, FusionDefinition, Statement, TensorView, Val, compute_tensor_descriptor, ops
from fusion.ir.ops import BITCASTS, OPS


@pytest.mark.parametrize(
    ("sizes", "strides", "contiguity", "stride_order"),
    [
        ([], [], [], []),
        ([4, 3], [3, 1], [True, True], [1, 0]),
        ([4, 3], [1, 4], [True, True], [0, 1]),
        ([4, 3], [0, 1], [None, True], [1, 0]),
        ([4, 3], [8, 2], [False, False], [1, 0]),
        ([4, 3], [6, 2], [True, False], [1, 0]),
        ([4, 1, 3], [3, 3, 1], [True, None, True], [2, 1, 0]),
        ([4, 5, 3], [1, 0, 8], [False, None, True], [0, 1, 2]),
        ([2, 3, 4, 5], [60, 1, 15, 3], [True] * 4, [3, 0, 2, 1]),
    ],
)
def test_compute_tensor_descriptor(sizes, strides, contiguity, stride_order):
    assert compute_tensor_descriptor(sizes, strides) == (contiguity, stride_order)


def test_handles(fd):
    x, k, two = fd.define_tensor([-1, 8], dtype=DataType.Half), fd.define_scalar(), fd.define_scalar(2, DataType.Float)
    assert (x.ndim, x.dtype(), x.is_tensor(), k.is_tensor()) == (2, DataType.Half, True, False)
    assert [each.is_symbolic() for each in (k, two, *x.shape())] == [True, False, True, False]
    assert list(map(str, (x, k, two, ops.size(x, -1)))) == [
        "Half[in0.size0, 8]",
        "Double(in1)",
        "Float(2.0)",
        "Index(8)",
    ]
    assert type(k) is Val
    assert TensorView.__mro__[-3:-1] == (Val, Statement)


def test_declaring_by_example(fd):
    example = torch.empty(4, 1, 6, dtype=torch.int32)
    assert str(fd.from_pytorch(example)) == "Int32[in0.size0, 1, in0.size2]"
    assert str(fd.from_pytorch(example, static_sizes=True)) == "Int32[4, 1, 6]"
    assert str(fd.define_tensor(sizes=[2, 3], strides=[3, 1], static_sizes=True)) == "Float[2, 3]"


def test_the_recording_can_be_read_after_its_block():
    with FusionDefinition() as fd:
        x, k = fd.define_tensor([-1]), fd.define_scalar(None, DataType.Float)
        fd.define_scalar(3)
        y = fd.ops.mul(x, k)
        fd.add_output(y)
    assert (fd.fusion.inputs(), fd.fusion.outputs()) == ([x, k], [y])
    assert "mul(t0, in1)" in fd.fusion.print_math()
    assert str(y.size(0)) == "Index(in0.size0)"


def test_contiguity_is_listed_in_memory_order(backend):
    with backend.define() as fd:
        fd.add_output(ops.neg(fd.define_tensor([-1, 1, 3], [False, True, None], stride_order=[1, 0, 2])))
    x = torch.randn(3, 7)[:, :4].T[:, None]
    assert backend.run(fd, [x])[0].equal(-x)
    with pytest.raises(RuntimeError, match="input 0 has stride 3 in dim 0"):
        backend.run(fd, [x.contiguous()])


def test_an_input_or_a_repeat_may_be_an_output(backend, define):
    x = torch.randn(5)
    outputs = backend.run(define(lambda x: [x, *[ops.neg(x)] * 2], x), [x])
    assert [out.tolist() for out in outputs] == [x.tolist(), (-x).tolist(), (-x).tolist()]


def test_an_op_that_changes_nothing_still_copies(backend, define):
    x = backend.move(torch.arange(5))
    fd = define(lambda x: [ops.set(x), ops.ceil(x), ops.cast(x, DataType.Int), ops.clamp(x, None, None)], x)
    for out in backend.execute(fd, [x]):
        assert out.equal(x)
        assert out.data_ptr() != x.data_ptr()


@pytest.mark.parametrize("returned", ["never", "before", "after"])
def test_writing_in_place(backend, returned):
    with backend.define() as fd:
        x = fd.define_tensor([-1], True, DataType.Half)
        doubled = ops.cast(ops.mul(x, 2), DataType.Half) if returned == "after" else ops.mul(x, 2)
        if returned == "before":
            fd.add_output(doubled)
        fd.add_output(doubled, alias_input=x)
        fd.add_output(ops.neg(x))
        if returned == "after":
            fd.add_output(doubled)
    original = torch.randn(9).half()
    given = backend.move(original.clone())
    outputs = backend.execute(fd, [given])
    assert given.cpu().equal(original * 2)
    factors = {"never": [-1], "before": [2, -1], "after": [-1, 2]}[returned]
    assert [out.tolist() for out in outputs] == [(original * factor).tolist() for factor in factors]
    assert returned != "after" or outputs[1].data_ptr() == given.data_ptr()


def test_a_cpu_scalar_tensor_stands_beside_others(backend):
    x, scale = torch.randn(6), torch.tensor(1.5, dtype=torch.float64)
    with backend.define() as fd:
        fd.add_output(ops.mul(fd.from_pytorch(x), fd.from_pytorch(scale)))
    close(backend.execute(fd, [backend.move(x), scale])[0], x * 1.5)


def test_inputs_are_flattened_by_one_level():
    x = torch.arange(6.0)
    with FusionDefinition() as with_vector:
        with_vector.add_output(ops.reshape(with_vector.define_tensor([-1]), with_vector.define_vector(2)))
    with FusionDefinition() as plain:
        plain.add_output(ops.reshape(plain.define_tensor([-1]), [plain.define_scalar(DataType.Int) for _ in range(2)]))
    for fd in (with_vector, plain):
        for inputs in ([x, [2, 3]], (x, (2, 3)), [x, 2, 3], iter([x, [2, 3]])):
            assert fd.execute(inputs)[0].equal(x.view(2, 3))


def test_options_and_devices_are_accepted():
    with FusionDefinition() as fd:
        fd.add_output(ops.iota(3))
    (out,) = fd.execute([], device="cpu", _enable_options=["fast_math"], _disable_options=["kernel_reuse"])
    assert out.tolist() == [0, 1, 2]


def test_a_second_block_starts_afresh():
    fd = FusionDefinition()
    for length in (2, 3):
        with fd:
            fd.add_output(ops.iota(length))
        assert [len(out) for out in fd.execute([], device="cpu")] == [length]


def test_blocks_nest():
    with FusionDefinition() as outer:
        x = outer.define_tensor([-1])
        with FusionDefinition() as inner:
            inner.add_output(ops.iota(2))
            with pytest.raises(RuntimeError, match="another definition"):
                outer.define_scalar()
        outer.add_output(ops.neg(x))
    assert outer.execute([torch.ones(2)])[0].tolist() == [-1, -1]


def test_each_thread_has_its_own_current_definition():
    both_open, definitions = threading.Barrier(2, timeout=30), {}

    def record(length):
        with FusionDefinition() as fd:
            both_open.wait()
            fd.add_output(ops.iota(length))
            both_open.wait()
        definitions[length] = fd

    threads = [threading.Thread(target=record, args=(length,)) for length in (2, 3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert {length: str(fd.fusion.outputs()) for length, fd in definitions.items()} == {2: "[Int[2]]", 3: "[Int[3]]"}


def test_ops_is_a_module_with_every_row_of_the_table():
    assert importlib.import_module("fusion.ops") is ops is FusionDefinition().ops
    assert len(ops.__all__) == 135
    assert set(OPS) - set(ops.__all__) == {op.name for op in BITCASTS.values()}
    assert all(getattr(ops, name).__name__ == name for name in ops.__all__)


def test_the_version_compares_as_one():
    assert fusion.version() == f"{fusion.__version__}.0"
    assert fusion.version() > "0.0.10"


def test_dtype_conversions():
    assert torch_dtype_to_nvfuser_dtype(torch.int64) is DataType.Int
    assert torch_dtype_to_nvfuser_dtype(float) is DataType.Double
    assert python_scalar_to_nvfuser_dtype(True) is DataType.Bool
    with pytest.raises(KeyError, match="int16"):
        torch_dtype_to_nvfuser_dtype(torch.int16)


@pytest.mark.parametrize("dtype", [torch.float, torch.cfloat], ids=str)
def test_to_return_an_overwritten_input_is_to_return_that_input(backend, dtype):
    before = torch.randn(2, 3, dtype=dtype)
    with backend.define() as fd:
        x = fd.from_pytorch(before)
        fd.add_output(x)
        fd.add_output(doubled := ops.add(x, x), alias_input=x)
        for output in (ops.set(x), x, doubled):
            fd.add_output(output)
    given = backend.move(before.clone())

    first, old, again, new = backend.execute(fd, [given])

    assert first.data_ptr() == again.data_ptr() == given.data_ptr() != old.data_ptr()
    torch.testing.assert_close([x.cpu() for x in (given, new, old)], [before * 2, before * 2, before])


def test_an_overwritten_input_is_returned_by_a_manual_schedule_too():
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1])
        fd.add_output(ops.add(x, 1.0), alias_input=x)
        fd.add_output(x)
    given = torch.zeros(3)
    assert fd.manual_validate([given])[0] is given
    assert given.tolist() == [1, 1, 1]
