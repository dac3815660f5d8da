"""What eager refuses, compiled code refuses: at once if the arguments show it, and else when the data does."""

from math import inf, nan

import pytest
import torch
import torch.nn.functional as F
from compiled import GLOBALS, table
from frontend.dynamo.against_eager import check, compiled, copies, explained, trained
from runtime.programs import in_new_process

import fusion
from fusion import gemm

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def on(*backends):
    return pytest.mark.parametrize("backend", backends, indirect=True)


def operands():
    x = torch.arange(1.0, 13).view(3, 4)
    return {"x": x, "half": x.half(), "ints": x.int(), "flags": x > 5, "big": torch.ones(2, 20, 30, dtype=torch.int32)}


def as_function(expression, inputs):
    """The function of those inputs that the expression names, and their values."""
    names = [name for name in compile(expression, expression, "eval").co_names if name in inputs]
    return eval(f"lambda {', '.join(names)}: ({expression})", dict(GLOBALS)), [inputs[name] for name in names]


def fails_as_eager(backend, function, *arguments, ours=None):
    """Compares the errors' types and messages, and what is left in the arguments."""
    given, reference = copies(arguments, backend.device), copies(arguments, backend.device)
    with pytest.raises(Exception) as expected:
        function(*reference)
    with pytest.raises(expected.type) as raised:
        (ours or compiled(backend, function))(*given)
    assert str(raised.value) == str(expected.value)
    torch.testing.assert_close(given, reference)


REFUSED_ARGUMENTS = """
    ints.clamp(max=2**31); half.masked_fill(flags, 7e4); torch.full_like(ints, inf); F.pad(ints, (1, 1), value=nan)
    half.clamp(-1e9, 0); ints.add(ints, alpha=2**40); F.hardtanh(ints, -1, 2**33); ints ** -1
    F.adaptive_avg_pool2d(big, 4); big.softmax(1); flags.abs(); x.clone().uniform_(2, 1); (x + 1, ints.softmax(0))[0]
    torch.aminmax(x, out=(half[0, 0], half[0, 1])); x.view(-1)[1:].copy_(x.view(-1)[:-1])
    (x.add_(1), half.fill_(1e6), x.add_(1))
"""


@on("cpu", "cuda")
@pytest.mark.parametrize("expression", table(REFUSED_ARGUMENTS))
def test_a_refused_argument_raises(backend, expression):
    function, arguments = as_function(expression, operands())
    try:
        function(*copies(arguments, backend.device))
    except RuntimeError:
        with pytest.raises(RuntimeError):
            compiled(backend, function)(*copies(arguments, backend.device))
    else:
        assert backend.name == "cuda"
        check(backend, function, *arguments)


@on("cpu", "cuda")
def test_a_refusal_comes_in_its_turn_and_leaves_no_mode_on(backend):
    def update(x, half):
        with torch.no_grad(), torch.autocast(x.device.type):
            x.add_(1)
            half.masked_fill_(half > 0, 1e6)
            x.add_(1)

    fails_as_eager(backend, update, torch.ones(3), torch.ones(3).half())
    assert torch.is_grad_enabled() and not torch.is_autocast_enabled(backend.device.type)


@on("aten")
@pytest.mark.parametrize(
    "expression, fine, refused",
    [
        ("ints.clamp(max=n)", (5, 7), 2**31),
        ("ints // n", (2, -3), 0),
        ("ints ** n", (2, 3), -2),
        ("half.masked_fill(flags, n)", (2.5, -inf), -1e9),
    ],
)
def test_a_number_that_varies_is_refused_only_at_its_bad_values(backend, expression, fine, refused):
    function, arguments = as_function(expression, {"n": None, **operands()})
    ours = compiled(backend, function, dynamic=True)

    def given(n):
        return [n if x is None else x for x in arguments]

    for n in (*fine, refused, *fine):
        if n is refused:
            fails_as_eager(backend, function, *given(n), ours=ours)
        else:
            torch.testing.assert_close(ours(*given(n)), function(*given(n)))


@on("aten")
@torch._dynamo.config.patch(capture_scalar_outputs=True)
def test_a_number_that_comes_from_data_is_checked_at_each_call(backend):
    ours, x = compiled(backend, lambda x, n: x.clamp(max=n.item())), operands()["ints"]
    assert ours(x, torch.tensor(4)).equal(x.clamp(max=4))
    with pytest.raises(RuntimeError, match="overflow"):
        ours(x, torch.tensor(2**31))


REFUSED_DATA = [
    ("x.index_add(1, i, x[:, :2])", [0, 3], [0, -1]),
    ("x.index_copy(1, i, x[:, :2])", [0, 3], [-1, 0]),
    ("(x.take(i * 3), x + 1)[1]", [0, -4], [0, 4]),
    ("F.embedding(i, x)[0] * 2", [0, 2], [0, 3]),
    ("x[i][i[:1]]", [0, 2], [0, 3]),
    ("x[:0].index_select(1, i)", [0, 3], [0, 4]),
    ("F.one_hot(i, 3)", [0, 2], [0, 3]),
    ("F.multilabel_margin_loss(x[0, :2], i)", [-1, 1], [-1, 2]),
    ("x[0, :2].long() % i", [2, -1], [2, 0]),
    ("(7 // i)[:1] + 1", [2, -1], [2, 0]),
    ("F.binary_cross_entropy(i, i * 0)", [0.0, 0.5], [0.5, nan]),
    ("half.masked_fill(flags, i)", -inf, 1e5),
    ("ints.index_fill(0, ints[0, :1].long(), i)", 2**31 - 1, 2**31),
]


@on("cpu", "emulator")
@pytest.mark.parametrize("expression, fine, refused", REFUSED_DATA, ids=[each[0] for each in REFUSED_DATA])
def test_refused_data_raises(backend, expression, fine, refused):
    function, arguments = as_function(expression, {"i": torch.tensor(fine), **operands()})
    _, bad = as_function(expression, {"i": torch.tensor(refused), **operands()})
    ours = compiled(backend, function)
    torch.testing.assert_close(ours(*arguments), function(*arguments))
    for run in (function, ours):
        with pytest.raises((RuntimeError, IndexError), match=r"(?i)out of|between 0 and 1|zero|overflow|smaller"):
            run(*bad)


@on("cpu")
def test_an_unused_result_is_checked_in_training_too(backend):
    def step(x, i):
        x.index_select(0, i)
        return x.sin()

    check(backend, step, trained(3), torch.tensor([2]))
    with pytest.raises(IndexError, match="out of range"):
        compiled(backend, step)(trained(3), torch.tensor([3]))


def between_two_updates(p, q, i):
    p.add_(1)
    q.mul_(2).add_(p[i].sum())
    p.add_(1)


def scatters_around_a_division(p, q, i):
    p.index_add_(0, i[:1], q[:1])
    q.index_copy_(0, i[:1], torch.ones(1) / (7 // (i[1:] - 9)))


def scatter_before_a_library_call(p, q, i):
    p.index_add_(0, i[:1], q[:1])
    return torch.linalg.cholesky(torch.eye(2) * (5 - i[1]))


def cache_after_a_lookup(p, q, i):
    found = q[i]
    p[:2] = 7.0
    return found


@on("cpu", "aten")
@pytest.mark.parametrize(
    "update", [between_two_updates, scatters_around_a_division, scatter_before_a_library_call, cache_after_a_lookup]
)
def test_a_failed_call_leaves_the_writes_that_eager_does(backend, update):
    p, q = torch.randn(2, 3).unbind()
    check(backend, update, p.clone(), q.clone(), torch.tensor([1, 2]))
    fails_as_eager(backend, update, p.clone(), q.clone(), torch.tensor([1, 9]))


@on("cpu")
def test_fusions_own_ops_check_before_any_write_too(backend):
    def update(step, a, b, d, counts):
        step.add_(1)
        gemm.m_grouped_bf16_gemm_nt_masked(a, b, d, counts, 4)

    a, b, d = (torch.ones(2, 8, 8, dtype=torch.bfloat16) for _ in range(3))
    step, counts = torch.zeros(100), torch.tensor([4, 9], dtype=torch.int32)
    with pytest.raises(RuntimeError, match="masked_m"):
        compiled(backend, update)(step, a, b, d, counts)
    assert step.eq(1).all()


@on("emulator")
def test_a_gpu_makes_only_its_own_checks_and_takes_no_kernel_for_them(backend):
    def kernels(function, *arguments):
        return [each.source for each in fusion.explain(function, *arguments, backend="cuda").kernels]

    ints, chances = torch.ones(64, dtype=torch.int64), torch.rand(64)
    (division,) = kernels(lambda a, b: a // b, ints, ints + 1)
    (loss,) = kernels(F.binary_cross_entropy, chances, chances.flip(0))
    (lookup,) = kernels(lambda x, i: x.add_(F.one_hot(i, 64).float() * x), torch.ones(64, 64), ints)
    (masked,) = kernels(lambda x, i: x[i].tril(), torch.ones(64, 64), ints)
    assert "checked_index" in masked and "asserted" not in masked
    assert "asserted" not in division and "asserted" in loss and "asserted" in lookup
    assert "asserted" in explained(backend, lambda a, b: a // b, ints, ints + 1).kernels[0].source


@on("cuda")
def test_refused_data_is_a_device_side_assertion(backend):
    # The assertion ruins its process's CUDA context.
    done = in_new_process("""
import torch, fusion
def step(a, b, chances):
    torch.nn.functional.binary_cross_entropy(chances, chances)
    return a // b
ours, ones = torch.compile(step, backend="fusion"), torch.ones(5, device="cuda")
print(ours(ones.long(), ones.long() * 0, ones).cpu().numel(), flush=True)
ours(ones.long(), ones.long(), ones * 2).cpu()
""")
    assert done.returncode != 0 and done.stdout.split()[:1] == ["5"], done.stderr
    assert "device-side assert" in done.stderr and "between 0 and 1" in done.stdout + done.stderr
