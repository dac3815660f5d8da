"""Values, interned scalars, the evaluator, the verifier and the printer."""

import math
from dataclasses import replace

import pytest
import torch

from fusion.ir import DataType, Graph, Output, primitives
from fusion.ir.arithmetic import apply, cast
from fusion.ir.evaluate import Evaluator, evaluate_op
from fusion.ir.ops import OPS, represent
from fusion.ir.passes.verify import MalformedGraph, verify
from fusion.ir.scalar import ONE, ZERO, as_index, constant, node, symbol, variable
from fusion.ir.tensor import Broadcast, Cat, Copy, ExternMatmul, Full, Input, Permute, Pointwise, Reduce, Slice
from fusion.ir.values import Pointer, Struct, same, value_key

Float, Half, Int, Int32 = DataType.Float, DataType.Half, DataType.Int, DataType.Int32


def distinct_values():
    numbers = [0, 0.0, -0.0, False, 1, 1.0, True, 1 + 0j, complex(1, -0.0), float("nan"), complex("nan")]
    pointers = [Pointer(16, Float), Pointer(16, Half), Pointer(32, Float)]
    structs = [Struct((("a", 1),)), Struct((("a", True),)), Struct((("b", 1),))]
    return [*numbers, *pointers, *structs, b"", b"1", [], [0.0], [-0.0], [[0.0]], [float("nan")]]


def test_values_are_the_same_only_by_type_and_bits():
    for row, first in enumerate(distinct_values()):
        for column, second in enumerate(distinct_values()):
            assert same(first, second) == (row == column), f"{first!r} and {second!r}"
    assert len(set(map(value_key, distinct_values() * 2))) == len(distinct_values())


def test_tensors_are_the_same_by_identity():
    x = torch.ones(2)
    assert same([x], [x])
    assert not same(x, x.clone())


def test_pointers_count_elements():
    x = torch.ones(8, dtype=torch.float16)
    assert Pointer.to(x) + 3 == Pointer.to(x[3:])
    assert Pointer.to(x[5:]) - Pointer.to(x) == 5
    with pytest.raises(TypeError, match="Float from one to Half"):
        Pointer.to(x) - Pointer(0, Float)


def test_struct_fields_are_found_by_name():
    assert Struct((("size", [2, 3]), ("data", b"x")))["size"] == [2, 3]


def test_constants_are_interned_by_bits():
    assert constant(0.0, Float) is not constant(-0.0, Float)
    assert constant(float("nan"), Float) is constant(float("nan"), Float)
    assert constant(1, Float) is constant(1.0, Float) is constant(True, Float)
    assert len({constant(1, dtype) for dtype in (Float, DataType.Double, Int, DataType.Index, DataType.Bool)}) == 5
    assert len({node("const", (), Float, value) for value in (1, 1.0, True)}) == 3


def test_symbols_with_other_facts_are_other_symbols():
    assert symbol("n", low=2) is symbol("n", low=2)
    assert len({symbol("n"), symbol("n", low=2), symbol("n", multiple_of=8), symbol("n", Int), variable("n", 4)}) == 5


@pytest.mark.parametrize(
    ("value", "dtype", "held"),
    [
        (2**31, Int32, -(2**31)),
        (-1, DataType.UInt64, 2**64 - 1),
        (-2.9, Int, -2),
        (0.1, Float, 0.10000000149011612),
        (1e5, Half, math.inf),
        (257, DataType.BFloat16, 256.0),
        (500, DataType.Float8_e4m3fn, 448.0),
        (1e6, DataType.Float8_e5m2, math.inf),
        (0.5, DataType.Bool, True),
        (2, DataType.Double, 2.0),
    ],
)
def test_a_type_rounds_or_wraps_what_it_holds(value, dtype, held):
    assert same(represent(value, dtype), held)


def test_an_integer_cannot_hold_nan():
    with pytest.raises(RuntimeError, match="nan cannot be converted to Int"):
        represent(math.nan, Int)


@pytest.mark.parametrize("op", [op for op in OPS.values() if op.host and op.name != "where"], ids=lambda op: op.name)
def test_host_functions_agree_with_the_references(op):
    samples = {Float: [-0.0, 0.1, -3e38, math.inf, math.nan], Int32: [0, -7, 2**31 - 1], DataType.Bool: [False, True]}
    for dtype in (dtype for dtype in samples if dtype.kind in op.kinds):
        values = torch.tensor(samples[dtype], dtype=dtype.torch_dtype)
        operands = torch.cartesian_prod(*[values] * op.arity).view(-1, op.arity)
        for row, expected in zip(operands.tolist(), op.reference(*operands.T).tolist()):
            assert same(evaluate_op(op.name, row, dtype), expected), f"{op.name}{row}"


def test_evaluator_computes_in_each_nodes_type():
    n, x = symbol("n"), symbol("x", Float)
    evaluate = Evaluator({n: 7})
    evaluate.bind(x, 2.0**24)
    assert evaluate.all([(n * n + 3) // 5, -n % 4]) == (10, 1)
    assert evaluate(apply("add", x, constant(1, Float))) == 2.0**24
    assert evaluate(apply("mul", cast(n, Int32), constant(2**30, Int32))) == -(2**30)
    assert evaluate(apply("div", cast(-n, Int), constant(2, Int))) == -3


def test_evaluator_names_what_it_cannot_compute():
    with pytest.raises(RuntimeError, match="rows has no value"):
        Evaluator()(symbol("rows") + 1)
    with pytest.raises(RuntimeError, match="division of 3 by zero"):
        evaluate_op("div", [3, 0], Int)


def test_the_lowest_integer_over_minus_one_wraps():
    assert evaluate_op("div", [-(2**63), -1], Int) == -(2**63)


def test_evaluator_takes_deep_expressions():
    total = x = symbol("x", DataType.Double)
    for _ in range(5000):
        total = apply("add", total, x)
    assert Evaluator({x: 1.0})(total) == 5001


n, THREE, FOUR = symbol("n", low=0), as_index(3), as_index(4)
matrix = Input((), (n, FOUR), Float, (0, 1))
halves = Input((), (n, FOUR), Half, (0, 1))
counts = Input((), (n, FOUR), Int, (0, 1))
vector = Input((), (THREE,), Float, (0,))
INPUTS = (matrix, halves, counts, vector)
first, _ = primitives.extern_results("sdpfa_fwd", [matrix], (matrix.shape, Float), ((), Int))

MALFORMED = [
    (primitives.copy(first.source), "without choosing one"),
    (first.source, "cannot be an output"),
    (replace(first, operands=(matrix,)), "do not fit"),
    (primitives.pointwise("neg", replace(matrix)), "is not an input"),
    (primitives.pointwise("add", matrix, halves), "types differ without a cast"),
    (primitives.pointwise("add", matrix, constant(1, Int)), "types differ without a cast"),
    (primitives.pointwise("add", matrix, vector), "shape changes without a broadcast"),
    (primitives.pointwise("add", matrix), "add takes 2 operands"),
    (primitives.pointwise("exp", counts), "exp is not defined for Int"),
    (primitives.pointwise("where", matrix, matrix, matrix), "condition is not Bool"),
    (Pointwise((constant(1, Float),), (), Float, "neg"), "shape changes without a broadcast"),
    (Copy((matrix,), matrix.shape, Half), "type changes without a cast"),
    (Full((constant(1, Float),), (constant(2, Int),), Float), "extent is not an Index"),
    (Full((constant(1, Int),), (), Float), "do not fit"),
    (Broadcast((vector,), (n, FOUR), Float, (1,)), "do not fit"),
    (Permute((matrix,), (n, n), Float, (0, 0)), "do not fit"),
    (primitives.reshape(vector, [FOUR]), "do not fit"),
    (Slice((matrix, ZERO), (ONE, ONE), Float), "do not fit"),
    (Cat((matrix, vector), matrix.shape, Float, 0), "do not fit"),
    (primitives.gather(matrix, matrix, 0), "do not fit"),
    (Reduce((halves,), (n,), Half, "sum", (1,)), "do not fit"),
    (Reduce((matrix,), (n,), Float, "median", (1,)), "do not fit"),
    (primitives.copy(matrix, [0, 0]), "do not fit"),
    (ExternMatmul((matrix, matrix), matrix.shape, Float, "convolve"), "do not fit"),
]


@pytest.mark.parametrize(("value", "reason"), MALFORMED)
def test_verifier_refuses(value, reason):
    with pytest.raises(MalformedGraph, match=reason):
        verify(Graph(INPUTS, (Output(value),)))


def test_verifier_refuses_a_write_of_another_type():
    with pytest.raises(MalformedGraph, match="cannot be written into"):
        verify(Graph(INPUTS, (Output(matrix, target=1),)))


def scaled_row_sums():
    factor = symbol("factor", Float)
    scaled = primitives.pointwise("mul", primitives.cast(halves, Float), factor)
    outputs = Output(primitives.reduce("sum", scaled, [1])), Output(primitives.cast(scaled, Half), 0, returned=False)
    return Graph((halves, factor), outputs)


def test_verifier_passes_a_sound_graph():
    graph = scaled_row_sums()
    assert verify(graph) is graph


def test_graph_prints_one_line_a_value():
    assert str(scaled_row_sums()).splitlines() == [
        "fusion(t0: Half[n, 4], factor: Float):",
        "  t1: Float[n, 4] = cast(t0)",
        "  t2: Float[n, 4] = mul(t1, factor)",
        "  t3: Float[n] = sum(t2, dims=(1,))",
        "  t4: Half[n, 4] = cast(t2)",
        "  t0 <- t4",
        "  return t3",
    ]


def test_graphs_that_differ_print_apart():
    values = [primitives.pointwise("add", matrix, constant(zero, Float)) for zero in (0.0, -0.0)]
    values += [primitives.copy(matrix), primitives.copy(matrix, [1, 0]), primitives.copy(matrix, boundary=True)]
    values += [primitives.gather(matrix, counts, dim) for dim in (0, 1)]
    assert len({str(Graph(INPUTS, (Output(value),))) for value in values}) == len(values)


def test_scalars_print_with_the_brackets_they_need():
    i = variable("i", 100)
    assert repr(n * 4 + i - 3) == "n * 4 + i - 3"
    assert repr((n * 2 + i) // 3) == "(n * 2 + i) // 3"
    assert repr(i % 3 * 2) == "(i % 3) * 2"
