"""The prelude against torch. Each test runs on the emulator and on the GPU, which holds the host twins to the PTX."""

import functools
import math
import re
import sys
from pathlib import Path

import pytest
import torch

import fusion
from fusion.backends import emulator
from fusion.backends.code import CompileError, KernelCode
from fusion.backends.cuda import nvrtc

TYPES = {
    "bool": torch.bool,
    "i32": torch.int32,
    "i64": torch.int64,
    "u32": torch.uint32,
    "u64": torch.uint64,
    "float": torch.float32,
    "double": torch.float64,
    "bf16": torch.bfloat16,
    "f16": torch.float16,
    "e4m3": torch.float8_e4m3fn,
    "e5m2": torch.float8_e5m2,
    "e8m0": torch.float8_e8m0fnu,
}
NAMES = {dtype: name for name, dtype in TYPES.items()}
NARROW = ["bf16", "f16", "e4m3", "e5m2", "e8m0"]
WIDTHS = [2, 4, 8, 16, 32]
SOFTWARE_FP8 = "#define HARDWARE_FP8 0\n"

runtime = functools.cache(emulator.compile_runtime)


def run_on_emulator(code, grid, arguments):
    emulator.EmulatedKernel(emulator.compile_library(code), code, runtime()).launch(grid, arguments)


def run_on_cuda(code, grid, arguments):
    from fusion.backends.cuda.driver import CudaKernel

    major, minor = torch.cuda.get_device_capability()
    if code.cluster > 1 and major < 9:
        pytest.skip("clusters need sm_90")
    kernel = CudaKernel(nvrtc.compile_cubin(code.source, f"sm_{major}{minor}"), code, torch.cuda.current_device())
    moved = [value.view(torch.uint8).cuda() if torch.is_tensor(value) else value for value in arguments]
    kernel.launch(grid, moved)
    for value, result in zip(arguments, moved, strict=True):
        if torch.is_tensor(value):
            value.view(torch.uint8).copy_(result)


@pytest.fixture(params=["emulator", "cuda"] if torch.cuda.is_available() else ["emulator"])
def run(request):
    """`run(code, grid, arguments)` takes contiguous CPU tensors, and leaves the results in them."""
    return run_on_cuda if request.param == "cuda" else run_on_emulator


def make_code(body, inputs, outputs, *, cluster=1, preamble=""):
    """A kernel over in0, in1, ... and out0, out1, ... of the named types, whose thread `i` runs if below `n`."""
    parameters = [f"Global<const {name}> in{k}" for k, name in enumerate(inputs)]
    parameters += [f"Global<{name}> out{k}" for k, name in enumerate(outputs)]
    source = f"""{preamble}#include "prelude.cuh"
KERNEL(64, 1) {f"CLUSTER({cluster})" if cluster > 1 else ""} void probe({", ".join(parameters)}, i32 n) {{
  const i32 tx = threadIdx.x, i = blockIdx.x * 64 + tx;
  ASSUME(tx < 64);
  if (i >= n) return;
  {body}
}}"""
    return KernelCode("probe", source, "P" * len(parameters) + "i", (64, 1, 1), cluster, shared_bytes=16384)


def execute(run, body, inputs, outputs, *, per_thread=1, **options):
    count = inputs[0].numel()
    results = [
        torch.full((count * TYPES[name].itemsize,), 0xA5, dtype=torch.uint8).view(TYPES[name]) for name in outputs
    ]
    code = make_code(body, [NAMES[x.dtype] for x in inputs], outputs, **options)
    threads = count // per_thread
    run(code, (math.ceil(threads / 64), 1, 1), [*inputs, *results, threads])
    return results


def check(run, inputs, expected, *, rtol=0.0, atol=0.0, **options):
    """Compares expressions over the elements `a` and `b` with the tensors that they map to."""
    body = "".join(f"const auto {name} = in{k}[i];\n" for k, name in enumerate("ab"[: len(inputs)]))
    body += "".join(f"out{k}[i] = {expression};\n" for k, expression in enumerate(expected))
    results = execute(run, body, inputs, [NAMES[want.dtype] for want in expected.values()], **options)
    for (expression, want), got in zip(expected.items(), results, strict=True):
        if rtol or atol:
            torch.testing.assert_close(
                got, want, rtol=rtol, atol=atol, equal_nan=True, msg=f"{expression}: {{}}".format
            )
        else:
            assert_same(got, want, expression)


def assert_same(got, want, label):
    """Bit for bit, except that any NaN will do for another."""
    same = (got.view(torch.uint8) == want.view(torch.uint8)).view(len(got), -1).all(1)
    if want.is_floating_point():
        same |= got.float().isnan() & want.float().isnan()
    assert same.all(), f"{label} is wrong in {(~same).sum()} places, first at {(~same).nonzero()[0].item()}"


def cast(x, name):
    # Older versions of torch overflow E4M3 to NaN.
    return (x.float().clamp(-448, 448) if name == "e4m3" else x).to(TYPES[name])


def all_patterns(name):
    bits = {1: torch.uint8, 2: torch.int16}[TYPES[name].itemsize]
    return torch.arange(256**bits.itemsize).to(bits).view(TYPES[name])


def rounding_cases():
    """Every tie of every narrow type, the floats on both sides of it, and every value that one can hold."""
    low_halves = [high + step for high in range(0, 0x10000, 0x1000) for step in (-1, 0, 1)]
    return ((torch.arange(0x10000) << 16)[:, None] + torch.tensor(low_halves)).int().view(torch.float32).flatten()


def random_values(name, count):
    if name == "bool":
        return torch.rand(count) < 0.5
    return torch.randint(256, (count * TYPES[name].itemsize,), dtype=torch.uint8).view(TYPES[name])


def all_pairs(values):
    return [column.contiguous() for column in torch.cartesian_prod(values, values).T]


def float_cases(name):
    magnitudes = torch.tensor([0, 1e-3, 0.3, 0.5, 0.999, 1, 1.5, 2, 2.5, 7, 30, math.inf, math.nan], dtype=TYPES[name])
    return torch.cat([magnitudes, -magnitudes, torch.randn(50, dtype=TYPES[name])])


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.mark.parametrize("preamble", ["", SOFTWARE_FP8], ids=["default", "software_fp8"])
class TestNarrowFloats:
    @pytest.mark.parametrize("name", NARROW)
    def test_every_pattern_converts(self, run, preamble, name):
        x = all_patterns(name)
        targets = ["bool", "float", "double", *NARROW]
        check(run, [x], {f"convert<{to}>(a)": cast(x.float(), to) for to in targets}, preamble=preamble)

    def test_floats_round_to_nearest_even(self, run, preamble):
        x = rounding_cases()
        check(run, [x], {f"convert<{to}>(a)": cast(x, to) for to in NARROW}, preamble=preamble)

    def test_vector_stores_round_alike(self, run, preamble):
        x = rounding_cases()
        body = "Registers<float, 8> held; load_vector<8>(held, 0, in0, i * 8);"
        for k in range(len(NARROW)):
            body += f"store_vector<4>(out{k}, i * 8, held, 0);"
            body += f"store_vector<2>(out{k}, i * 8 + 4, held, 4); store_vector<2>(out{k}, i * 8 + 6, held, 6);"
        for name, got in zip(NARROW, execute(run, body, [x], NARROW, per_thread=8, preamble=preamble), strict=True):
            assert_same(got, cast(x, name), name)


@pytest.mark.parametrize("name", TYPES)
def test_every_pair_of_types_converts(run, name):
    x = cast(torch.cat([torch.rand(500) * 300, torch.zeros(1)]), name)
    reference = x.float() if name in NARROW else x
    check(run, [x], {f"convert<{to}>(a)": cast(reference, to) for to in TYPES})


@pytest.mark.parametrize("name", ["i32", "i64", "u64"])
def test_large_integers_convert(run, name):
    x = random_values(name, 1000)
    check(run, [x], {f"convert<{to}>(a)": cast(x, to) for to in TYPES})


def test_double_rounds_through_float(run):
    x = torch.tensor([1 + 2.0**-bits + 2.0**-40 for bits in (3, 4, 8, 11)] + [1e300, -1e-300], dtype=torch.float64)
    check(run, [x], {f"convert<{to}>(a)": cast(x.float(), to) for to in NARROW} | {"convert<bool>(a)": x != 0})


@pytest.mark.parametrize("name", ["float", "double"])
def test_floats_saturate_to_integers(run, name):
    values = [-math.inf, -(2.0**63), -(2.0**31), -1.75, -0.5, 2.75, 2.0**31, 2.0**32, 2.0**63, 2.0**64, math.inf]
    expected = {}
    for to in ["i32", "u32", "i64", "u64"]:
        limits = torch.iinfo(TYPES[to])
        from_nan = 0 if name == "float" and limits.bits == 32 else limits.min or 2 ** (limits.bits - 1)
        clamped = [int(min(max(value, limits.min), limits.max)) for value in values]
        expected[f"convert<{to}>(a)"] = torch.tensor([*clamped, from_nan], dtype=TYPES[to])
    check(run, [torch.tensor([*values, math.nan], dtype=TYPES[name])], expected)


C_UNARY = "acos acosh asin asinh atan atanh cos cosh sin sinh tan tanh exp exp2 expm1 log log10 log1p log2 erf erfc"
C_UNARY += " erfinv lgamma rsqrt sqrt ceil floor trunc sigmoid"
C_BINARY = "atan2 fmod nextafter copysign"


@pytest.mark.parametrize(("name", "rtol"), [("float", 2e-6), ("double", 1e-13)])
def test_float_functions(run, name, rtol):
    a, b = all_pairs(float_cases(name))
    expected = {f"{function}(a)": getattr(torch, function)(a.double()) for function in C_UNARY.split()}
    expected |= {f"{function}(a, b)": getattr(torch, function)(a, b) for function in C_BINARY.split()}
    expected |= {"power(a, b)": a.double() ** b.double(), "minimum(a, b)": a.minimum(b), "maximum(a, b)": a.maximum(b)}
    expected |= {"truncated_mod(a, b)": a.fmod(b), "floored_mod(a, b)": a.remainder(b), "signum(a)": a.sign()}
    expected = {key: want.to(a.dtype) for key, want in expected.items()}
    # Near its zeros, CUDA's lgamma is accurate only in absolute terms.
    check(run, [a], {"lgamma(a)": expected.pop("lgamma(a)")}, rtol=rtol, atol=rtol)
    check(run, [a, b], expected, rtol=rtol, atol=1e-40)


@pytest.mark.parametrize("name", ["float", "double"])
def test_exact_float_functions(run, name):
    a, b = all_pairs(float_cases(name))
    expected = {"is_nan(a)": a.isnan(), "is_finite(a)": a.isfinite(), "sign_bit(a)": a.signbit(), "rint(a)": a.round()}
    expected |= {"absolute(a)": a.abs(), "fabs(a)": a.abs(), "quotient(a, b)": a / b}
    expected |= {f"infinity<{name}>()": torch.full_like(a, math.inf), f"quiet_nan<{name}>()": a * math.nan}
    check(run, [a, b], expected)


def test_negative_zero_is_the_lesser_float(run):
    a, b = all_pairs(torch.tensor([0.0, -0.0]))
    check(run, [a, b], {"minimum(a, b)": -(-a + -b), "maximum(a, b)": a + b})


def test_erfcinv_holds_in_the_tail(run):
    y = torch.cat([torch.logspace(-300, 0, 500, dtype=torch.float64), torch.tensor([0, 0.49, 1.3, 1.999, 2, 2.5, -1])])
    check(run, [y], {"erfcinv(a)": -torch.special.ndtri(y / 2) / math.sqrt(2)}, rtol=1e-13)


@pytest.mark.parametrize("name", ["i32", "i64"])
def test_integer_functions(run, name):
    limits = torch.iinfo(TYPES[name])
    values = [*range(-7, 8), 12, 18, 31, 32, 33, 63, 64, 65, 1 << 20, limits.max, limits.min + 1]
    a, b = all_pairs(torch.tensor(values, dtype=TYPES[name]))
    pairs = list(zip(a.tolist(), b.tolist(), strict=True))
    logical = torch.tensor([x % 2**limits.bits >> n if 0 < n < limits.bits else x * (n == 0) for x, n in pairs])
    expected = {"minimum(a, b)": a.minimum(b), "maximum(a, b)": a.maximum(b), "absolute(a)": a.abs()}
    expected |= {"signum(a)": a.sign(), "power(a, b)": a**b, "gcd(a, b)": a.gcd(b), "shift_left(a, b)": a << b}
    expected |= {"shift_right(a, b)": a >> b, "shift_right_logical(a, b)": logical.to(a.dtype)}
    check(run, [a, b], expected)
    a, b = a[b != 0], b[b != 0]
    expected = {"quotient(a, b)": a.div(b, rounding_mode="trunc"), "truncated_mod(a, b)": a.fmod(b)}
    check(run, [a, b], expected | {"floored_div(a, b)": a // b, "floored_mod(a, b)": a % b})


def test_unsigned_functions(run):
    values = [1, 2, 6, 63, 64, 2**32 - 1, 2**63, 2**64 - 1]
    pairs = [(a, b) for a in values for b in values]
    references = {
        "minimum(a, b)": min,
        "maximum(a, b)": max,
        "gcd(a, b)": math.gcd,
        "absolute(a)": lambda a, b: a,
        "signum(a)": lambda a, b: 1,
        "power(a, b)": lambda a, b: pow(a, b, 2**64),
        "floored_div(a, b)": lambda a, b: a // b,
        "floored_mod(a, b)": lambda a, b: a % b,
        "shift_right(a, b)": lambda a, b: a >> min(b, 64),
        "multiply_high(u32(a), u32(b))": lambda a, b: (a % 2**32) * (b % 2**32) >> 32,
    }
    as_tensor = functools.partial(torch.tensor, dtype=torch.uint64)
    expected = {key: as_tensor([reference(*pair) for pair in pairs]) for key, reference in references.items()}
    check(run, [as_tensor(column) for column in zip(*pairs, strict=True)], expected)


def test_bool_functions(run):
    a, b = all_pairs(torch.tensor([False, True]))
    check(run, [a, b], {"minimum(a, b)": a & b, "maximum(a, b)": a | b, "absolute(a)": a, "signum(a)": a})


def test_fast_exponentials(run):
    x = all_patterns("bf16").float()
    check(run, [x], {"fast_exp(a)": x.double().exp().float()}, rtol=1e-5, atol=2.0**-148)
    check(run, [x], {"fast_sigmoid(a)": x.double().sigmoid().float()}, rtol=1e-5, atol=2.0**-126)


def test_fast_tanh(run):
    x = torch.cat([all_patterns("bf16").float(), torch.linspace(-1, 1, 20001)])
    check(run, [x], {"fast_tanh(a)": x.double().tanh().float()}, rtol=1e-6)
    x = torch.tensor([-math.inf, -1e30, -10, -0.0, 0.0, 10, 1e30, math.inf])
    check(run, [x], {"fast_tanh(a)": x.tanh()})


def test_fast_erf(run):
    x = torch.cat([all_patterns("bf16").float(), torch.linspace(-5, 5, 20001)])
    check(run, [x], {"fast_erf(a)": x.double().erf().float()}, rtol=5e-6, atol=2.0**-148)
    check(run, [x], {"fast_erf_plus_one(a)": (-x.double()).erfc().float()}, rtol=5e-6, atol=3e-8)
    x = torch.tensor([-math.inf, -1e30, -10, -0.0, 0.0, 10, 1e30, math.inf])
    check(run, [x], {"fast_erf(a)": x.erf(), "fast_erf_plus_one(a)": x.erf() + 1})


def test_fast_divide_covers_the_whole_range(run):
    magnitudes = torch.cat([torch.logspace(-44, 38.5, 150), torch.tensor([0, math.inf, math.nan])])
    a, b = all_pairs(torch.cat([magnitudes, -magnitudes]))
    check(run, [a, b], {"fast_divide(a, b)": a / b}, rtol=5e-7, atol=2.0**-148)


def test_approximate_instructions_flush_subnormals(run):
    x = torch.tensor([-130.0, 2.0**127, 2.0**-127, -0.0, 4.0])
    expected = {"exp2_approx(a)": [0, math.inf, 1, 1, 16], "rcp_approx(a)": [-1 / 130, 0, math.inf, -math.inf, 0.25]}
    check(run, [x], {key: torch.tensor(values) for key, values in expected.items()}, rtol=3e-7)


def vector_body(name):
    """For each width, reverses 32 elements on their way through registers and shared memory."""
    body = f"Shared<{name}> tile = shared<{name}>(0, 64 * 32);"
    for k, width in enumerate(WIDTHS):
        each_vector = f'_Pragma("unroll") for (int at = 0; at < 32; at += {width})'
        body += f"""{{
          Registers<{name}, 32> loaded, staged, reversed;
          {each_vector} load_vector<{width}>(loaded, at, in0, i64(i) * 32 + at);
          keep_packed(loaded);
          {each_vector} store_vector<{width}>(tile, (tx ^ 1) * 32 + at, loaded, at);
          barrier();
          {each_vector} load_vector<{width}>(staged, at, tile, tx * 32 + at);
          barrier();
          _Pragma("unroll") for (int at = 0; at < 32; ++at) reversed.set(at, staged.get(31 - at));
          {each_vector} store_vector<{width}>(out{k}, (i ^ 1) * 32 + at, reversed, at);
        }}"""
    return body


@pytest.mark.parametrize("name", ["bool", "e4m3", "bf16", "i32", "double"])
def test_vectors_of_every_width(run, name):
    x = random_values(name, 128 * 32)
    want = x.view(torch.uint8).view(128, 32, -1).flip(1).flatten().view(x.dtype)
    for width, got in zip(WIDTHS, execute(run, vector_body(name), [x], [name] * 5, per_thread=32), strict=True):
        assert_same(got, want, f"width {width}")


@pytest.mark.parametrize("name", ["bool", "i32", "i64", "u64", "float", "double"])
def test_shuffles(run, name):
    x, i = random_values(name, 128), torch.arange(128)
    rows = x.view(torch.uint8).view(128, -1)
    sources = {"shuffle_xor(a, 5)": i ^ 5, "shuffle(a, 7)": i // 32 * 32 + 7}
    check(run, [x], {key: rows[source].flatten().view(x.dtype) for key, source in sources.items()})


def cluster_body(name):
    return f"""Shared<{name}> tile = shared<{name}>(16, 64);
      Shared<u64> boxes = shared<u64>(0, 2);
      if (tx == 0) open_mailbox(boxes, 1);
      cluster_arrive_relaxed(); cluster_wait();
      prefetch(in0, i, 64, 0, n);
      send(boxes, 1, (blockIdx.x + 1) % 4, tile, tx, in0[i]);
      receive(boxes, 1, 0, 64 * sizeof({name}), tx == 0);
      out0[i] = tile[tx];"""


@pytest.mark.parametrize("name", ["float", "i64"])
def test_mailboxes(run, name):
    x = random_values(name, 2 * 4 * 64)
    (got,) = execute(run, cluster_body(name), [x], [name], cluster=4)
    assert_same(got, x.view(2, 4, 64).roll(1, 1).flatten(), name)


def test_checked_index_ignores_inactive_indices(run):
    index, active = torch.tensor([0, 9, 5, -1, 10]), torch.tensor([True, True, False, False, False])
    check(run, [index, active], {"checked_index(a, 10, b)": index * active})


def whole_prelude():
    """A kernel that calls everything but the cluster functions."""
    lines = ["prefetch(in0, i, 64, 0, n);", vector_body("bf16")]
    lines += ["double sum = checked_index(n, i, tx) + multiply_high(n, i); Registers<float, 2> pair;"]
    unary = [*C_UNARY.split(), "erfcinv", "rint", "fabs", "is_nan", "is_finite", "sign_bit", "absolute", "signum"]
    binary = ["minimum", "maximum", "power", "quotient", "truncated_mod", "floored_mod"]
    integer = ["floored_div", "gcd", "shift_left", "shift_right", "shift_right_logical"]
    for name in ["float", "double"]:
        lines += [f"sum += {function}({name}(sum));" for function in unary]
        lines += [f"sum += {function}({name}(sum), {name}(n));" for function in binary + C_BINARY.split()]
    for name in ["i32", "i64", "u64"]:
        lines += [f"sum += {function}({name}(sum), {name}(n));" for function in binary + integer]
        lines += [f"sum += absolute({name}(sum)) + signum({name}(sum));"]
    for name in ["bool", "i32", "i64", "u64", "float", "double"]:
        lines += [f"sum += shuffle(shuffle_xor({name}(sum), 1), n);"]
    lines += [f"sum += convert<double>(convert<{b}>(convert<{a}>(sum)));" for a in TYPES for b in TYPES]
    lines += ["pair.set(0, fast_divide(fast_exp(sum), fast_tanh(sum))); pair.set(1, fast_sigmoid(sum));"]
    lines += [f"store_vector<2>(out{5 + k}, i * 2, pair, 0);" for k in range(len(NARROW))]
    return make_code("\n".join(lines), ["bf16"], ["bf16"] * 5 + NARROW).source


@pytest.mark.parametrize("arch", ["sm_80", "sm_89", "sm_90", "sm_100", "sm_120"])
def test_prelude_compiles_for_every_target(arch):
    sources = [whole_prelude()]
    if arch not in ("sm_80", "sm_89"):
        sources += [make_code(cluster_body(name), [name], [name], cluster=4).source for name in ["float", "i64"]]
    for source in sources:
        assert nvrtc.compile_cubin(source, arch).startswith(b"\x7fELF")


@pytest.mark.parametrize("arch", ["sm_80", "sm_90", "sm_100"])
@pytest.mark.parametrize("name", ["bf16", "f16", "e4m3", "e5m2"])
def test_vectors_move_16_bytes_and_stay_in_registers(arch, name):
    body = f"""Registers<{name}, 32> held; Registers<float, 32> result;
      load_vector<32>(held, 0, in0, i * 32);
      _Pragma("unroll") for (int k = 0; k < 32; ++k) result.set(k, convert<float>(held.get(k)) * n);
      store_vector<32>(out0, i * 32, result, 0);"""
    source = make_code(body, [name], [name]).source
    ptx = nvrtc.compile_ptx(source, arch)
    accesses = re.findall(r"\b(?:ld|st)\.(?!param)\S+", ptx)
    assert len(accesses) == 4 * TYPES[name].itemsize
    assert all(re.fullmatch(r"(ld\.global\.nc|st\.global)\.(v4\..32|v2\..64)", access) for access in accesses), accesses
    in_software = arch == "sm_80" and TYPES[name].itemsize == 1
    assert ptx.count(f"{name}x2.f32") == (0 if in_software else 16)
    usage = nvrtc.resource_usage(source, arch)
    assert (usage.spill_bytes, usage.stack_bytes) == (0, 0)


def test_no_name_in_a_kernel_hides_a_function_that_it_may_call():
    sources = "".join(path.read_text() for path in Path(fusion.__file__).parent.rglob("*.py"))
    names = set(re.findall(r'\b(?:variable|Buffer|let|loop|unrolled|vectorized|declare|counter)\("(\w+)"', sources))
    functions = set(re.findall(r"INLINE [\w<>:&* ]+? (\w+)\(", nvrtc.prelude_text()))
    assert {"first_tile", "accumulator"} <= names and {"first", "shuffle"} <= functions
    assert not names & functions


def test_resource_usage_sees_local_memory():
    body = "Registers<float, 256> held; for (int k = 0; k < n; ++k) held.set(k, in0[k]); out0[i] = held.get(i);"
    usage = nvrtc.resource_usage(make_code(body, ["float"], ["float"]).source, "sm_90")
    assert usage.stack_bytes >= 1024
    assert usage.registers > 0


def test_compile_error_carries_the_log():
    with pytest.raises(CompileError, match=r"(?s)sm_90.*kernel\.cu\(6\).*nonsense"):
        nvrtc.compile_cubin(make_code("nonsense;", ["float"], []).source, "sm_90")


def test_missing_nvrtc_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    nvrtc._nvrtc.cache_clear()
    with pytest.raises(CompileError, match=r"fusion-jit\[nvrtc\]"):
        nvrtc.compile_cubin("", "sm_90")
