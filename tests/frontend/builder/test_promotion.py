import pytest

from fusion import DataType, ops


def operand(fd, spec):
    """`"Half"` is a tensor with a dim, `"Half 0-d"` one without, `"Half scalar"` a scalar; a number is itself."""
    if not isinstance(spec, str):
        return spec
    name, _, form = spec.partition(" ")
    if form == "scalar":
        return fd.define_scalar(DataType[name])
    return fd.define_tensor([] if form else [-1], dtype=DataType[name])


@pytest.mark.parametrize(
    ("op", "operands", "expected"),
    [
        ("add", ["Half", "Half"], "Float"),
        ("add", ["Half", "BFloat16"], "Float"),
        ("add", ["Float8_e4m3fn", "Int"], "Float"),
        ("add", ["Float", "Double"], "Double"),
        ("add", ["Int32", "Int"], "Int"),
        ("add", ["Int", "Half"], "Float"),
        ("add", ["Bool", "Bool"], "Bool"),
        ("add", ["Float", "Double 0-d"], "Float"),
        ("add", ["Int", "Double 0-d"], "Double"),
        ("add", ["Float 0-d", "Double 0-d"], "Double"),
        ("add", ["Float 0-d", "Double scalar"], "Float"),
        ("add", ["Int32", 1], "Int32"),
        ("add", ["Bool", 1], "Int"),
        ("add", ["Index", "Int32"], "Index"),
        ("add", ["Int32", "Index scalar"], "Int32"),
        ("add", ["Bool", "Index scalar"], "Index"),
        ("mul", ["Int", 2.0], "Double"),
        ("mul", ["Int", "Float scalar"], "Float"),
        ("mul", [2.0, "Float"], "Float"),
        ("neg", ["BFloat16"], "Float"),
        ("div", ["Int32", "Int32"], "Int32"),
        ("truediv", ["Int", "Int"], "Float"),
        ("atan2", ["Int", "Double"], "Double"),
        ("exp", ["Bool"], "Float"),
        ("exp", ["Half"], "Float"),
        ("reciprocal", ["Int"], "Float"),
        ("abs", ["Half"], "Half"),
        ("ceil", ["Int32"], "Int32"),
        ("silu", ["BFloat16"], "BFloat16"),
        ("relu", ["Bool"], "Bool"),
        ("frac", ["Half"], "Half"),
        ("lt", ["Half", "Int"], "Bool"),
        ("logical_and", ["Float", "Int"], "Bool"),
        ("bitwise_not", ["Bool"], "Bool"),
        ("where", ["Bool", "Half", "Half"], "Half"),
        ("where", ["Bool", "Half", 0.0], "Half"),
        ("where", ["Bool", "Half", "BFloat16"], "Float"),
        ("where", ["Bool", 1.0, 0.0], "Double"),
        ("lerp", ["Half", "Half", 0.5], "Float"),
        ("addcmul", ["Int32", "Int32", "Int32", 2.0], "Int32"),
        ("clamp", ["Int32", 0.0, 5.0], "Int32"),
        ("clamp", ["Half", 0, None], "Half"),
        ("threshold", ["Int32", 0.5, 1.0], "Int32"),
        ("sum", ["Half"], "Half"),
        ("sum", ["Bool"], "Int"),
        ("prod", ["Int32"], "Int"),
        ("sum", ["Half", DataType.Double], "Double"),
        ("max", ["Int32"], "Int32"),
        ("var", ["Half", [0]], "Float"),
        ("var", ["Int32", [0]], "Double"),
        ("matmul", ["Half", "Half"], "Half"),
    ],
    ids=str,
)
def test_result_type(fd, op, operands, expected):
    assert getattr(ops, op)(*(operand(fd, spec) for spec in operands)).dtype() is DataType[expected]


def test_ops_on_scalars_give_scalars(fd):
    size = fd.define_tensor([-1]).size(0)
    results = [ops.add(1, 2.5), ops.div(-7, 2), ops.isnan(3), ops.mul(size, 2), ops.cast(2.75, DataType.Int32)]
    assert list(map(str, results)) == ["Double(3.5)", "Int(-3)", "Bool(False)", "Index(in0.size0 * 2)", "Int32(2)"]
    assert not any(result.is_tensor() for result in results)


def test_welford_counts_in_index(fd):
    results = ops.welford(fd.define_tensor([-1, -1]), [1])
    assert [result.dtype() for result in results] == [DataType.Float, DataType.Float, DataType.Index]
