import math
import mmap
import os
import platform
import shutil
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from support import close, long

import fusion
from fusion._garbage import without_collection
from fusion.backends import host
from fusion.backends.cpu import backend, pages
from fusion.runtime import calls, kernels
from fusion.runtime.caches import Bounded

ON_X86_LINUX = platform.machine() == "x86_64" and platform.libc_ver()[0] == "glibc"


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def compiled(function, **settings):
    return torch.compile(function, backend="fusion", options={"strict": True}, fullgraph=True, **settings)


def row_sum(x):
    with fusion.FusionDefinition() as fd:
        fd.add_output(fd.ops.sum(fd.ops.exp(fd.from_pytorch(x)), [1]))
    return fd


def test_it_is_the_default_for_cpu_tensors():
    x = torch.randn(3, 40)
    for report in (row_sum(x).explain([x]), fusion.explain(lambda x: x.exp().sum(1), x)):
        (kernel,) = report.kernels
        assert report.backend == "cpu" and not report.fallbacks
        assert "#pragma omp simd" in kernel.source


def norm_backward(x, y):
    return (y - x * (x * y).mean(-1, keepdim=True)) * 2, (x * y).sum(0), y.sum(0)


def mixed(x, y):
    turned = (x + y).t().contiguous()
    return x.softmax(-1), y.softmax(0), x.sum(), *norm_backward(x, y), turned, x.cumsum(0), y.cumsum(1), x.amax(0)


@pytest.mark.parametrize("dynamic", [long(False), True])
def test_every_scheduler_on_ragged_sizes(dynamic):
    function = compiled(mixed, dynamic=dynamic)
    for shape in [(37, 20), (3, 70001), (4099, 33), (130, 1031)]:
        x, y = torch.randn(shape), torch.randn(shape)
        for actual, expected in zip(function(x, y), mixed(x.double(), y.double()), strict=True):
            close(actual, expected, scale=math.sqrt(x.numel() / expected.numel() + max(shape)) / 8)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("shape", [(5, 33), (2, 300001)])
def test_a_product_less_its_maximum_is_zero_there(shape, dtype):
    def peaks(x, y):
        logits = x * y, -(x * 0.7), (x * 0.3).flip(1), torch.cat([x * 0.9, y], 1), F.pad(x * 1.1, (1, 2))
        return [(each - each.amax(1, keepdim=True)).amax(1) for each in logits], (x * 1.3).softmax(1)

    x, y = torch.randn(shape, dtype=dtype) * 1e10, torch.randn(shape, dtype=dtype)
    zeros, weights = compiled(peaks, dynamic=False)(x, y)
    assert not torch.stack(zeros).any()
    close(weights, (x * 1.3).double().softmax(1))


def test_both_copies_of_an_unswitched_loop_name_what_their_lanes_share():
    def function(x, centre, target):
        return torch.exp(x - centre[:, None]) - (torch.arange(x.size(1)) == target[:, None]).float()

    given = torch.randn(9, 128256), torch.randn(9), torch.randint(128256, (9,))
    close(compiled(function)(*given), function(*given))


def test_statistics_over_several_dims():
    x = torch.randn(5, 6, 23, 47)
    function = compiled(lambda x: F.batch_norm(x, None, None, training=True))
    for each in (x, x.contiguous(memory_format=torch.channels_last)):
        close(function(each), F.batch_norm(x.double(), None, None, training=True))


@pytest.mark.parametrize(("shape", "dim"), [((1, 1 << 24), 1), ((1 << 20, 16), 0)])
def test_a_long_sum_is_as_accurate_as_eagers(shape, dim):
    x = torch.rand(shape) + 1
    exact = x.double().sum(dim)
    ours, eager = ((each / exact - 1).abs().max() for each in (compiled(lambda x: x.sum(dim))(x), x.sum(dim)))
    assert ours <= max(eager, 2**-23)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_conversions_are_eagers(dtype):
    narrow = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    halfway = (narrow[1:].float() / 2 + narrow[:-1].float() / 2).contiguous()
    wide = torch.cat([halfway, halfway.nextafter(halfway * 2), halfway.nextafter(halfway / 2), narrow.float() * 1.001])
    results = compiled(lambda narrow, wide: (narrow.float(), wide.to(dtype)))(narrow, wide)
    for actual, expected in zip(results, (narrow.float(), wide.to(dtype)), strict=True):
        torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
        assert (actual.signbit() == expected.signbit())[~expected.isnan()].all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_vector_math_keeps_special_values(dtype):
    def functions(x):
        return x.exp(), x.log(), x.tanh(), x.erf(), x.sigmoid(), x.neg(), x.clamp(min=-1e-3)

    special = torch.tensor([0, -0.0, math.inf, -math.inf, math.nan, 1e-40, 88.5, -88.5, -103, -105, 3e38, -3e38])
    x = torch.cat([special.repeat(16), torch.linspace(-20, 20, 4001)]).to(dtype)
    for actual, expected in zip(compiled(functions)(x), functions(x.double()), strict=True):
        tiny = torch.finfo(dtype).tiny
        close(actual.where(actual.abs() > tiny, 0), expected.where(actual.abs() > tiny, 0), scale=0)
        assert actual.isnan().equal(expected.isnan()) and (expected[actual.abs() <= tiny].abs() <= 2 * tiny).all()
        assert actual.signbit()[:2].equal(expected.signbit()[:2])


@pytest.mark.skipif(not ON_X86_LINUX, reason="it needs glibc's libmvec")
def test_exp_runs_in_the_vector_library():
    x = torch.randn(3, 400)
    source = row_sum(x).explain([x]).kernels[0].source
    (binary,) = {each.binary for each in kernels._compiled.values() if each.code.source == source}
    assert b"_ZGV" in binary


def test_threads_are_torchs_and_change_no_bit(threads, monkeypatch):
    teams, parallel = [], backend._parallel()
    monkeypatch.setattr(backend, "_parallel", lambda: lambda *call: teams.append(call[2]) or parallel(*call))
    function, x, results = compiled(norm_backward, dynamic=False), torch.randn(2, 700, 520), []
    for count in (1, 2, 5):
        threads(count)
        teams.clear()
        results.append(function(*x))
        assert set(teams) == {count} - {1}
    assert all(a.equal(b) for result in results for a, b in zip(result, results[0], strict=True))
    teams.clear()
    function(*torch.randn(2, 7, 520))
    assert not teams


@pytest.mark.skipif(not ON_X86_LINUX, reason="it counts threads in /proc")
def test_it_starts_no_threads_beside_torchs(threads):
    threads(4)
    x = torch.randn(700, 520)
    fd = row_sum(x)
    fd.explain([x])
    x.sin()
    before = set(os.listdir("/proc/self/task"))
    fd.execute([x])
    assert set(os.listdir("/proc/self/task")) <= before


def test_scratch_does_not_grow_with_the_rows():
    def scratch(rows):
        report = fusion.explain(norm_backward, torch.empty(rows, 512), torch.empty(rows, 512))
        return [line.split("allocate")[1] for line in report.plan if "allocate" in line and str(rows) not in line]

    assert len(scratch(1 << 14)) == 4
    assert scratch(1 << 14) == scratch(1 << 16)


@pytest.mark.parametrize("rows", [3, 40000])
def test_a_bad_index_raises_and_the_next_call_works(rows):
    function, table = compiled(F.embedding), torch.randn(5, 8)
    good = torch.randint(5, (rows,))
    with pytest.raises(IndexError, match="index 9 is out of range for a dim of size 5"):
        function(torch.cat([good[1:], torch.tensor([9])]), table)
    assert function(good, table).equal(table[good])


@pytest.mark.parametrize("compiler", ["clang++", "g++ -march=x86-64", "g++ -march=skylake-avx512"])
def test_other_compilers_and_targets_have_binaries_of_their_own(compiler, monkeypatch):
    if not shutil.which(compiler.split()[0]) or ("-march" in compiler and not ON_X86_LINUX):
        pytest.skip(f"{compiler} is not here")
    native = backend.CpuJit().toolchain()
    monkeypatch.setenv("CXX", compiler)
    monkeypatch.setattr(kernels, "_compiled", Bounded(64))
    assert backend.CpuJit().toolchain() != native
    x = torch.randn(5, 333)
    assert row_sum(x).explain([x]).kernels
    if "avx512" not in compiler or torch.backends.cpu.get_cpu_capability() == "AVX512":
        close(row_sum(x).execute([x])[0], x.double().exp().sum(1))


def test_without_a_compiler_it_warns_once_and_aten_runs(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CXX", raising=False)
    x = torch.randn(3, 40)
    calls._has_compiler.cache_clear()
    try:
        with pytest.warns(RuntimeWarning, match=r"Install g\+\+") as caught:
            results = row_sum(x).execute([x])[0], compiled(lambda x: x.exp().sum(1))(x)
            assert row_sum(x).explain([x]).backend == "aten"
    finally:
        calls._has_compiler.cache_clear()
    assert sum("Install" in str(each.message) for each in caught) == 1
    for result in results:
        close(result, x.double().exp().sum(1))


def test_large_products_get_huge_pages_and_eagers_values(monkeypatch):
    def products(a, b, c):
        return a @ b, torch.addmm(c, a, b, beta=2), a[None].bmm(b[None]), a[:9] @ b

    advised = []
    monkeypatch.setattr(pages, "_madvise", lambda: lambda start, length, _: advised.append(length))
    inputs = torch.randn(1100, 3), torch.randn(3, 1200), torch.randn(1200)
    torch.testing.assert_close(compiled(products)(*inputs), products(*inputs), check_stride=True)
    assert len(advised) == 3 * hasattr(mmap, "MADV_HUGEPAGE") and all(advised)


@pytest.mark.skipif(platform.system() != "Linux", reason="it counts the lines of /proc/self/maps")
def test_libraries_in_cycles_are_unloaded_though_python_never_looks_for_those(monkeypatch):
    def mapped():
        return len({line.split()[5] for line in Path("/proc/self/maps").read_text().splitlines() if "fusion-" in line})

    monkeypatch.setattr(host, "LOADS_BETWEEN_SEARCHES", 8)
    binary, before = host.build_library("an empty library", "", (), host.INCLUDE), mapped()
    with without_collection():
        for _ in range(16):
            library = host.load_library(binary)
            library.cycle = library
        assert mapped() <= before + 9


@pytest.mark.skipif(not (ON_X86_LINUX and shutil.which("g++")), reason="libmvec is for g++ on x86")
@pytest.mark.parametrize("target", ["native", "haswell", long("sandybridge"), "x86-64"])
def test_a_function_has_the_same_bits_in_vector_and_scalar_loops(target, monkeypatch):
    """The first result is computed in whole vectors and a remainder, and the gather makes the second a scalar loop."""
    if target in ("haswell", "sandybridge") and torch.backends.cpu.get_cpu_capability() == "DEFAULT":
        pytest.skip("this CPU has no AVX2")
    monkeypatch.setenv("CXX", f"g++ -march={target}")
    for dtype in (torch.float32, torch.float64):
        x, order = torch.rand(1013, dtype=dtype) * 3, torch.randperm(1013)
        results = []
        for gathers in (False, True):
            with fusion.FusionDefinition(backend="cpu") as fd:
                y, positions = fd.from_pytorch(x), fd.from_pytorch(order)
                y = fd.ops.index_select(y, positions, 0) if gathers else y
                for function in (fd.ops.exp, fd.ops.log, fd.ops.sin, fd.ops.tanh, fd.ops.erf):
                    fd.add_output(function(y))
                fd.add_output(fd.ops.pow(y, y))
            results.append(torch.stack(fd.execute([x, order])))
        assert results[0][:, order].equal(results[1])
        torch.testing.assert_close(results[0], torch.stack([x.exp(), x.log(), x.sin(), x.tanh(), x.erf(), x**x]))


def test_exp_is_within_an_ulp_over_its_whole_range():
    x = torch.cat([torch.linspace(-110, 90, 1_000_001), torch.tensor([-torch.inf, torch.inf, torch.nan, -3e38, 3e38])])
    with fusion.FusionDefinition(backend="cpu") as fd:
        fd.add_output(fd.ops.exp(fd.from_pytorch(x)))
    expected = x.double().exp().float()
    torch.testing.assert_close(fd.execute([x])[0], expected, rtol=2**-23, atol=2**-149, equal_nan=True)
