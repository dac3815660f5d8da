"""The translation to nvFuser, replayed into our own builder and, where it is present, into the real package."""

import sys
import types

import pytest
import torch
from support import close, nvfuser_stand_in

import fusion
from fusion.backends.aten import evaluate_graph
from fusion.backends.nvfuser.program import NvFuserProgram
from fusion.backends.nvfuser.translate import describe_layout
from fusion.ir import DataType, Graph, Kind, Output, primitives
from fusion.ir.arithmetic import cast
from fusion.ir.evaluate import Evaluator
from fusion.ir.index import dense_strides
from fusion.ir.ops import OPS
from fusion.ir.passes.verify import verify
from fusion.ir.scalar import ONE, ZERO, as_index, constant, symbol
from fusion.ir.tensor import ExternMatmul, Input

translating = pytest.mark.parametrize("backend", ["replay", "nvfuser"], indirect=True)

CPU = torch.device("cpu")
Float, Half, Int = DataType.Float, DataType.Half, DataType.Int
rows, columns, TWO = symbol("rows", low=2), symbol("columns", low=2), as_index(2)
SIZES = {rows: 6, columns: 8}


def dense(dtype, shape=(rows, columns)):
    return Input(dense_strides(shape), shape, dtype, tuple(range(len(shape))))


def sample(x, sizes):
    """Values from 1 to 4: fit to be divisors, shifts and indices."""
    values = torch.rand(Evaluator(sizes).all(x.shape)) * 3 + 1
    return values > 2.5 if x.dtype is DataType.Bool else values.to(x.dtype.torch_dtype)


def graph_of(inputs, values):
    return verify(Graph(tuple(inputs), tuple(map(Output, values))))


def check(backend, inputs, values, *bindings):
    """One program gives aten's results under each binding of its symbols."""
    graph = graph_of(inputs, values)
    program = NvFuserProgram(graph)
    for bound in bindings or [SIZES]:
        arguments = [sample(x, bound) if isinstance(x, Input) else bound[x] for x in inputs]
        results = program(backend.move_all(arguments), Evaluator(bound), backend.device)
        for value, result, expected in zip(values, results, evaluate_graph(graph, arguments, Evaluator(bound), CPU)):
            assert result.dtype == value.dtype.torch_dtype, value
            close(result, expected)
    return results


@translating
@pytest.mark.parametrize("dtype", [Float, DataType.Double, DataType.BFloat16, DataType.Int32, Int, DataType.Bool])
def test_every_op(backend, dtype):
    a, b, mask, scalar = dense(dtype), dense(dtype), dense(DataType.Bool), constant(2, dtype)
    fraction = primitives.pointwise("div", a, constant(5, dtype)) if dtype.kind is Kind.FLOAT else a
    values = [
        primitives.pointwise("where", mask, *pair) for pair in ((a, b), (a, scalar), (scalar, constant(0, dtype)))
    ]
    for op in OPS.values():
        if dtype.kind in op.kinds and op.arity == 1 and op.result is None:
            values.append(primitives.pointwise(op.name, a if op.name == "acosh" else fraction))
        elif dtype.kind in op.kinds and op.arity == 2:
            values += [primitives.pointwise(op.name, *pair) for pair in ((a, b), (scalar, b))]
    check(backend, [a, b, mask], values)


@translating
@pytest.mark.parametrize("dtype", [Half, DataType.Int32, DataType.Bool])
def test_reductions_keep_their_type(backend, dtype):
    x = dense(dtype)
    values = [primitives.reduce(op, x, [1]) for op in ("sum", "prod", "max", "min")]
    check(backend, [x], [*values, primitives.reduce("sum", x, [0, 1]), primitives.reduce("max", x, [0])])


@translating
def test_casts_between_all_types(backend):
    dtypes = [DataType.Bool, DataType.Int32, Int, Half, DataType.BFloat16, Float, DataType.Double]
    inputs = [dense(dtype) for dtype in (*dtypes, DataType.Float8_e4m3fn, DataType.Float8_e5m2)]
    check(backend, inputs, [primitives.cast(x, other.dtype) for x in inputs for other in inputs if other is not x])


@translating
@pytest.mark.parametrize("dtype", [Float, DataType.Float8_e4m3fn, DataType.Float8_e5m2, DataType.Bool])
def test_movement_at_several_sizes(backend, dtype):
    x, start = dense(dtype), symbol("start")
    views = [
        primitives.permute(x, [1, 0]),
        primitives.reshape(x, [rows * columns]),
        primitives.reshape(x, [ONE, rows, ONE, columns]),
        primitives.broadcast(primitives.narrow(x, [start, ZERO], [ONE, columns]), [TWO, rows, columns], [1, 2]),
        primitives.narrow(x, [ONE, start], [rows - 1, TWO]),
    ]
    values = [
        *map(primitives.copy, views),
        primitives.pad(x, [ZERO, -ONE], [start, TWO], constant(3, dtype)),
        primitives.cat([x, primitives.full([rows, TWO], constant(1, dtype))], 1),
    ]
    check(backend, [x, start], values, {**SIZES, start: 2}, {rows: 5, columns: 11, start: 3})


@translating
def test_selections_of_inputs_and_of_computed_values(backend):
    x, start = dense(Float), symbol("start")
    row = primitives.narrow(primitives.pointwise("neg", x), [start, ZERO], [ONE, columns])
    shifted = primitives.pointwise("add", x, primitives.broadcast(row, x.shape, [0, 1]))
    column = primitives.narrow(shifted, [ZERO, ONE], [rows, ONE])
    corner = primitives.narrow(primitives.permute(x, [1, 0]), [start, ONE], [ONE, ONE])
    values = [primitives.reshape(row, [columns]), *(primitives.pointwise("exp", each) for each in (column, corner))]
    check(backend, [x, start], values, {**SIZES, start: 2}, {rows: 5, columns: 11, start: 3})


@translating
def test_a_reduction_keeps_an_expanded_dim(backend):
    x = dense(Float)
    expanded = primitives.pointwise("neg", primitives.broadcast(x, [rows, TWO, columns], [0, 2]))
    moved = primitives.reshape(primitives.permute(expanded, [2, 0, 1]), [columns * rows, TWO])
    values = [primitives.reduce("sum", expanded, dims) for dims in ([0], [2], [0, 1])]
    check(backend, [x], [*values, primitives.reduce("max", moved, [0])])


@translating
def test_run_time_scalars_and_factories(backend):
    x, factor, flag, length = dense(Float), symbol("factor", Float), symbol("flag", DataType.Bool), symbol("length")
    values = [
        primitives.pointwise("div", primitives.pointwise("mul", x, factor), cast(columns, Float)),
        primitives.pointwise("where", flag, x, factor),
        primitives.pointwise("add", primitives.iota(length), cast(rows, Int)),
        primitives.full([rows, length], cast(factor, Half)),
        primitives.pointwise("exp", primitives.full([], factor)),
    ]
    first, second = {factor: 0.25, flag: True, length: 3}, {factor: 2.0, flag: False, length: 9}
    check(backend, [x, factor, flag, length], values, {**SIZES, **first}, {rows: 3, columns: 5, **second})


@translating
def test_indexing_and_library_calls(backend):
    x, positions, one_each = dense(Float), dense(DataType.Int32), dense(Int, (TWO, ONE))
    weight, bias = dense(Float, (TWO, columns)), dense(Float, (TWO,))
    values = [
        primitives.gather(x, positions, 1),
        primitives.gather(x, one_each, 1),
        primitives.scatter(x, one_each, primitives.full(one_each.shape, constant(9, Float)), 1),
        ExternMatmul((x, primitives.permute(weight, [1, 0])), (rows, TWO), Float, "matmul"),
        ExternMatmul((x, weight, bias), (rows, TWO), Float, "linear"),
    ]
    check(backend, [x, positions, one_each, weight, bias], values)


@translating
def test_empty_operands_never_reach_nvfuser(backend):
    empty, x = dense(Float, (rows, ZERO)), dense(Float)
    weight, bias = dense(Float, (TWO, ZERO)), dense(Float, (TWO,))
    values = [
        primitives.pointwise("exp", empty),
        primitives.reduce("max", empty, [1]),
        primitives.cat([empty, x], 1),
        primitives.pad(empty, [ZERO, ONE], [ZERO, ONE], constant(3, Float)),
        ExternMatmul((empty, weight), (rows, TWO), Float, "linear"),
        ExternMatmul((empty, weight, bias), (rows, TWO), Float, "linear"),
    ]
    check(backend, [empty, x, weight, bias], values)


@translating
@pytest.mark.parametrize("position", [-1, 8])
def test_an_index_out_of_range_is_reported(backend, position):
    x, positions = dense(Float), dense(Int)
    program = NvFuserProgram(graph_of([x, positions], [primitives.gather(x, positions, 1)]))
    arguments = [sample(x, SIZES), sample(positions, SIZES)]
    arguments[1][3, 2] = position
    with pytest.raises(RuntimeError, match="gather index is out of range for dim 1, whose size is 8"):
        program(backend.move_all(arguments), Evaluator(SIZES), backend.device)


@translating
def test_only_views_of_inputs_share_memory(backend):
    x = dense(Float)
    negated = primitives.pointwise("neg", x)
    values = [primitives.permute(x, [1, 0]), primitives.copy(x), negated, negated, primitives.permute(negated, [1, 0])]
    argument = backend.move(sample(x, SIZES))
    view, *others = NvFuserProgram(graph_of([x], values))([argument], Evaluator(SIZES), backend.device)
    assert view.data_ptr() == argument.data_ptr()
    assert len({each.untyped_storage().data_ptr() for each in (argument, *others)}) == 5


@pytest.mark.parametrize(
    ("shape", "strides"),
    [
        ((4, 3), (3, 1)),
        ((4, 3), (1, 4)),
        ((4, 3), (0, 1)),
        ((4, 3), (8, 2)),
        ((2, 3, 4, 5), (60, 1, 15, 3)),
        ((2, 3, 4), (1, 0, 2)),
        ((2, 1, 4), (8, 0, 1)),
    ],
)
def test_layout_is_described_as_the_builder_would(shape, strides):
    order = tuple(sorted(range(len(shape)), key=lambda dim: -strides[dim]))
    layout = describe_layout(Input(tuple(map(as_index, strides)), tuple(map(as_index, shape)), Float, order))
    described = layout["contiguity"], layout.get("stride_order", list(reversed(range(len(shape)))))
    assert described == tuple(fusion.compute_tensor_descriptor(shape, strides))


def negation(dtype=Float):
    x = dense(dtype)
    return graph_of([x], [primitives.pointwise("neg", x)])


def test_a_type_that_nvfuser_lacks_is_named():
    with pytest.raises(RuntimeError, match="cannot compute with Float8_e8m0fnu"):
        NvFuserProgram(negation(DataType.Float8_e8m0fnu), nvfuser_stand_in())


def test_a_result_of_the_wrong_shape_is_refused(monkeypatch):
    monkeypatch.setattr(fusion.FusionDefinition, "execute", lambda *_, device: [torch.ones(6, 1)])
    with pytest.raises(RuntimeError, match=r"the shape \(6, 1\), but it must be \(6, 8\)"):
        NvFuserProgram(negation(), nvfuser_stand_in())([torch.ones(6, 8)], Evaluator(SIZES), CPU)


def test_a_missing_package_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "nvfuser_direct", None)
    with pytest.raises(RuntimeError, match=r"not installed.*\[nvfuser\].*nvfuser-cu130-torch210") as raised:
        NvFuserProgram(negation())
    assert str(raised.value).endswith(f"this is torch {torch.__version__}")


def test_a_package_built_for_another_torch_says_why_it_failed(monkeypatch, tmp_path):
    (tmp_path / "nvfuser_direct.py").write_text("raise ImportError('undefined symbol: _ZN3c10')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "nvfuser_direct", raising=False)
    with pytest.raises(RuntimeError, match=r"failed to load \(undefined symbol: _ZN3c10\).*torch 2\.10 with CUDA 13"):
        NvFuserProgram(negation())


def test_the_real_package_refuses_cpu_tensors():
    module = types.ModuleType("nvfuser_direct")
    module.FusionDefinition, module.DataType = fusion.FusionDefinition, DataType
    with pytest.raises(RuntimeError, match="only on CUDA tensors, but the inputs are on cpu"):
        NvFuserProgram(negation(), module)([torch.ones(6, 8)], Evaluator(SIZES), CPU)
