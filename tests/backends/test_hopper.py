"""hopper.cuh against torch, on the emulator and on a Hopper GPU, and the misuses that the emulator traps."""

import functools

import pytest
import torch

from fusion.backends import emulator
from fusion.backends.code import KernelCode, TensorMapLayout
from fusion.backends.cuda import nvrtc

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
NAMES = {torch.bfloat16: "bf16", torch.float16: "f16", torch.float32: "float", E4M3: "e4m3", E5M2: "e5m2"}
HEADER = '#include "prelude.cuh"\n#include "tile.cuh"\n'

runtime = functools.cache(emulator.compile_runtime)
compile_cubin = functools.cache(functools.partial(nvrtc.compile_cubin, arch="sm_90a"))


@functools.cache
def emulate(code):
    return emulator.EmulatedKernel(emulator.compile_library(code), code, runtime())


def run_on_emulator(code, blocks, arguments, maps):
    emulate(code).launch((blocks, 1, 1), arguments, maps)


def run_on_cuda(code, blocks, arguments, maps):
    from fusion.backends.cuda.driver import CudaKernel

    binary = compile_cubin(code.source)
    if not torch.cuda.is_available() or torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("it compiles, but only an sm_90 GPU runs it")
    moved = [value.cuda() if torch.is_tensor(value) else value for value in arguments]
    CudaKernel(binary, code, torch.cuda.current_device()).launch((blocks, 1, 1), moved, maps)
    for value, result in zip(arguments, moved, strict=True):
        if torch.is_tensor(value):
            value.copy_(result)


@pytest.fixture(params=[run_on_emulator, run_on_cuda], ids=["emulator", "cuda"])
def run(request):
    """`run(code, blocks, arguments, maps)` takes contiguous CPU tensors, and leaves the results in them."""
    return request.param


def make_code(parameters, body, *, threads, cluster=1, shared_bytes=65536, preamble=""):
    source = f"""{HEADER}{preamble}
KERNEL({threads}, 1) {f"CLUSTER({cluster})" if cluster > 1 else ""} void probe({parameters}) {{
  const i32 tx = threadIdx.x, bx = blockIdx.x, lane = tx % 32, warp = shuffle(tx / 32, 0);
  {body}
}}"""
    formats = "P" * parameters.count("Global<") + "i" * parameters.count("i32 ")
    maps = parameters.count("TENSOR_MAP")
    return KernelCode(
        "probe", source, formats, (threads, 1, 1), cluster, shared_bytes, maps=maps, starts_early=maps > 0
    )


def unless(run):
    """Defines the macro that plants a mistake. The mistake is an argument, so that one compilation serves all."""
    choice = "(mistake == number ? wrong : right)" if run is run_on_emulator else "(right)"
    return f"#define UNLESS(number, right, wrong) {choice}"


def map_of(position, view, box, **options):
    """`box` is outermost first, as torch's shapes are."""
    size = view.itemsize
    strides = tuple(stride * size for stride in reversed(view.stride()[:-1]))
    return TensorMapLayout(
        position, view.storage_offset() * size, size, tuple(view.shape)[::-1], strides, box[::-1], **options
    )


def random(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


def poisoned(*shape, dtype=torch.float32):
    return torch.full(shape, torch.nan, dtype=dtype)


# A whole pipeline: persistent pairs of blocks share B, and each consumer warp stores its own rows.

PIPELINE = """
  constexpr int STAGES = 2;
  const auto as = shared<bf16>(0, STAGES * 8192), bs = shared<bf16>(32768, STAGES * 8192);
  const auto staging = shared<bf16>(65536, 8 * 1024);
  const auto full = shared<u64>(81920, STAGES), empty = shared<u64>(81920 + 8 * STAGES, STAGES);
  const i32 rank = bx % 2, across = (n + 127) / 128, tiles = (m + 255) / 256 * across, k_tiles = (k + 63) / 64;
  if (tx == 0) {
    prefetch_tensor_map(a_map);
    for (int s = 0; s < STAGES; ++s)
      mbarrier_init(full, s, 1), mbarrier_init(empty, s, UNLESS(1, 16, 8) + UNLESS(2, 0, 1));
    if (UNLESS(3, true, false)) fence_mbarrier_init();
  }
  cluster_arrive_relaxed();
  cluster_wait();
  if (UNLESS(4, true, false)) griddepcontrol_wait();
  i32 use = 0;
  if (warp < 4) {
    if (UNLESS(5, true, false)) setmaxnreg_dec<40>();
    if (warp > 0 || !elect_one()) return;
    for (i32 tile = bx / 2; tile < tiles; tile += gridDim.x / 2)
      for (i32 k_tile = 0; k_tile < k_tiles; ++k_tile, ++use) {
        const i32 s = use % STAGES, top = tile / across * 256 + rank * 128, left = tile % across * 128;
        if (UNLESS(6, true, false)) mbarrier_wait(empty, s, use / STAGES % 2 ^ 1);
        mbarrier_arrive_expect_tx(full, s, UNLESS(7, 32768, 16384) + UNLESS(8, 0, 16));
        tma_load(as, s * 8192, full, s, a_map, k_tile * 64, top);
        tma_load_multicast<3>(bs, s * 8192 + rank * 4096, full, s, 0, b_map, k_tile * 64, left + rank * 64);
        tma_prefetch(a_map, k_tile * 64 + 64, top);
      }
    for (int s = 0; s < UNLESS(9, STAGES, 0); ++s, ++use) mbarrier_wait(empty, use % STAGES, use / STAGES % 2 ^ 1);
    return;
  }
  setmaxnreg_inc<232>();
  const auto release = [&](i32 use) { if (lane < 2) mbarrier_arrive_remote(empty, use % STAGES, lane); };
  for (i32 tile = bx / 2; tile < tiles; tile += gridDim.x / 2) {
    Registers<float, 64> accumulator;
    for (i32 k_tile = 0; k_tile < k_tiles; ++k_tile, ++use) {
      const i32 s = use % STAGES;
      if (UNLESS(10, true, warp != 6)) mbarrier_wait(full, s, use / STAGES % 2);
      fence_operand(accumulator);
      if (UNLESS(11, true, false)) wgmma_fence();
#pragma unroll
      for (int at = 0; at < 8; at += 2)
        wgmma_ss<128, KMajor<128>, KMajor<128>>(accumulator, 0, as, s * 1024 + (warp / 4 - 1) * 512 + at,
                                                bs, s * 1024 + at, k_tile + at > 0);
      wgmma_commit();
      if (UNLESS(12, true, false)) wgmma_wait<1>();
      if (k_tile > 0) release(use - 1);
    }
    if (UNLESS(13, false, true)) accumulator.set(0, 1.0f);
    wgmma_wait<0>();
    fence_operand(accumulator);
    release(use - 1);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      Registers<float, 32> fragment;
#pragma unroll
      for (int i = 0; i < 32; ++i) fragment.set(i, accumulator.get(half * 32 + i));
      if (elect_one() && UNLESS(14, true, false)) tma_store_wait<0>();
      if (UNLESS(15, true, false)) sync_warp();
      store_fragment<false>(staging, (warp - 4) * 1024, fragment, lane);
      if (UNLESS(16, true, lane == 0)) fence_proxy_async();
      if (UNLESS(17, true, false)) sync_warp();
      if (elect_one()) {
        const i32 top = tile / across * 256 + rank * 128 + (warp - 4) * 16;
        tma_store(staging, (warp - 4) * 1024, c_map, tile % across * 128 + half * 64, top);
        if (UNLESS(18, true, false)) tma_store_commit();
      }
    }
  }
  if (elect_one() && UNLESS(19, true, false)) tma_store_wait<0>();
"""

PIPELINE_MISTAKES = {
    1: "race|one too many|deadlock",
    2: r"deadlock:\n.*mbarrier_wait at line \d+: phase 0 of the barrier at byte 81936 lacks 1 of 17 arrivals",
    3: "before fence_mbarrier_init",
    4: r"\(a_map\) before griddepcontrol_wait",
    5: "start with 168 registers take 128 more than they give up",
    6: "one too many|race",
    7: "race .* the wgmma .* the TMA load|deadlock|one too many",
    8: "(?s)deadlock:.* lacks 0 of 1 arrivals, and 16 bytes",
    9: "remote arrival.* has exited|has exited .* remote arrival",
    10: "race .* the wgmma .* the TMA load .* no mbarrier_wait",
    11: "no wgmma_fence",
    12: "race .* the TMA load .* the wgmma .* no wgmma_commit and wgmma_wait",
    13: "overwritten before the wgmma_wait",
    14: "race .* this write may overlap the TMA store .* tma_store_wait",
    15: "race .* this write may overlap the TMA store",
    16: "race .* the TMA store .* no fence_proxy_async",
    17: "race .* the TMA store .* wrote, with no barrier",
    18: "race .* this write may overlap the TMA store",
    19: "has exited with no tma_store_commit and tma_store_wait since the TMA store",
}


def run_pipeline(run, m, n, k, mistake=0):
    tensors = "Global<const bf16> a, Global<const bf16> b, Global<bf16> c"
    parameters = f"{tensors}, i32 m, i32 n, i32 k, i32 mistake, TENSOR_MAP a_map, TENSOR_MAP b_map, TENSOR_MAP c_map"
    code = make_code(parameters, PIPELINE, threads=384, cluster=2, shared_bytes=82048, preamble=unless(run))
    a, b = random(m, k, dtype=torch.bfloat16), random(n + 1, k, dtype=torch.bfloat16)
    c = poisoned(m + 1, n // 8 * 8 + 8, dtype=torch.bfloat16)
    maps = [map_of(0, a, (128, 64)), map_of(1, b[1:], (64, 64)), map_of(2, c[:m, :n], (16, 64))]
    run(code, 4, [a, b, c, m, n, k, mistake], maps)
    return c, a.double() @ b[1:].double().T


@pytest.mark.parametrize(("m", "n", "k"), [(300, 304, 200), (1, 8, 8)])
def test_pipeline(run, m, n, k):
    c, want = run_pipeline(run, m, n, k)
    torch.testing.assert_close(c[:m, :n].double(), want, rtol=2**-8, atol=1e-4)
    assert c[m:].isnan().all() and c[:, n:].isnan().all()


@pytest.mark.parametrize("mistake", PIPELINE_MISTAKES)
def test_mistake_in_a_pipeline_traps(mistake):
    with pytest.raises(emulator.Trap, match=PIPELINE_MISTAKES[mistake]):
        run_pipeline(run_on_emulator, 256, 256, 256, mistake)


# wgmma with A in registers: one warpgroup multiplies 64 x K by K x N, where K is four MMAs long.

REGISTER_OPERAND = """
  constexpr int PER_WORD = 4 / sizeof(A), K = 32 * PER_WORD;
  const auto bs = shared<B>(0, N * K);
  const auto full = shared<u64>(32768, 1);
  if (tx == 0) mbarrier_init(full, 0, 1), fence_mbarrier_init();
  barrier();
  griddepcontrol_wait();
  if (tx == 0) {
    mbarrier_arrive_expect_tx(full, 0, N * 128);
    if (ATOM_WIDTH == 0) tma_load(bs, 0, full, 0, b_map, 0, 0);
    else for (int column = 0; column < N; column += ATOM_WIDTH) tma_load(bs, column * K, full, 0, b_map, column, 0);
  }
  const i32 top = warp * 16 + lane / 4;
  Registers<A, 16 * PER_WORD> fragments;
#pragma unroll
  for (int i = 0; i < 16 * PER_WORD; ++i) {
    const int word = i / PER_WORD, k = (word / 2 * 4 + lane % 4) * PER_WORD + i % PER_WORD;
    fragments.set(i, a[(top + word % 2 * 8) * K + k]);
  }
  Registers<float, N / 2> accumulator;
#pragma unroll
  for (int i = 0; i < N / 2; ++i) accumulator.set(i, 7.0f);
  mbarrier_wait(full, 0, 0);
  fence_operand(fragments);
  fence_operand(accumulator);
  if (UNLESS(1, true, false)) wgmma_fence();
  if (UNLESS(2, false, tx == 77)) fragments.words[5] ^= 1;
#pragma unroll
  for (int mma = 0; mma < 4; ++mma) {
    const int a_at = mma * 4 * PER_WORD + UNLESS(3, 0, 2), b_vector = ATOM_WIDTH ? mma * 2 * ATOM_WIDTH : mma * 2;
    wgmma_rs<N, BLayout>(accumulator, 0, fragments, a_at, bs, b_vector, mma > 0);
    wgmma_commit();
  }
  wgmma_wait<1>();
  fragments.words[UNLESS(4, 11, 12)] ^= 1;
  wgmma_wait<0>();
  fence_operand(accumulator);
#pragma unroll
  for (int i = 0; i < N / 2; ++i) c[(top + i / 2 % 2 * 8) * N + i / 4 * 8 + lane % 4 * 2 + i % 2] = accumulator.get(i);
"""

REGISTER_OPERAND_MISTAKES = {
    1: "reads A from registers with no wgmma_fence",
    2: "reads A from registers with no wgmma_fence since they were written",
    3: "register index 2 is misaligned",
    4: "A registers of the wgmma .* were overwritten before the wgmma_wait",
}


def run_register_operand(run, a_type, b_type, n, atom_width, mistake=0):
    """With an `atom_width`, B is transposed: it is contiguous along N, in boxes of that many columns."""
    k = 128 // a_type.itemsize
    preamble = f"""{unless(run)}
using A = {NAMES[a_type]};
using B = {NAMES[b_type]};
using BLayout = {f"MNMajor<{atom_width}, {k}>" if atom_width else "KMajor<128>"};
constexpr int N = {n}, ATOM_WIDTH = {atom_width};"""
    parameters = "Global<const A> a, Global<const B> b, Global<float> c, i32 mistake, TENSOR_MAP b_map"
    code = make_code(parameters, REGISTER_OPERAND, threads=128, preamble=preamble)
    # Each type holds these exactly, and sums of them are exact even in the FP8 instruction's narrow accumulator.
    generator = torch.Generator().manual_seed(n)
    a, b = (torch.randint(-4, 5, shape, generator=generator).float() for shape in ((64, k), (k, n)))
    stored, c = (b if atom_width else b.T).contiguous().to(b_type), poisoned(64, n)
    b_map = map_of(1, stored, (k, atom_width) if atom_width else (n, k))
    run(code, 1, [a.to(a_type), stored, c, mistake], [b_map])
    return c, a @ b


@pytest.mark.parametrize(
    ("a_type", "b_type", "n", "atom_width"),
    [
        (torch.bfloat16, torch.bfloat16, 48, 0),
        (torch.bfloat16, torch.bfloat16, 128, 64),
        (torch.float16, torch.float16, 256, 0),
        (torch.float16, torch.float16, 96, 32),
        (torch.float32, torch.float32, 8, 0),
        (E4M3, E4M3, 16, 0),
        (E4M3, E5M2, 32, 0),
        (E5M2, E4M3, 64, 0),
        (E5M2, E5M2, 80, 0),
    ],
    ids=lambda value: NAMES.get(value),
)
def test_wgmma_with_a_in_registers(run, a_type, b_type, n, atom_width):
    torch.testing.assert_close(*run_register_operand(run, a_type, b_type, n, atom_width), rtol=0, atol=0)


@pytest.mark.parametrize("mistake", REGISTER_OPERAND_MISTAKES)
def test_mistake_with_a_in_registers_traps(mistake):
    with pytest.raises(emulator.Trap, match=REGISTER_OPERAND_MISTAKES[mistake]):
        run_register_operand(run_on_emulator, torch.bfloat16, torch.bfloat16, 48, 0, mistake)


# wgmma with both operands in shared memory, each in a layout of its own: one warpgroup multiplies 64 x 80 by 80 x 80.

SHARED_OPERANDS = """
  constexpr int N = 80, K = 80;
  const auto as = shared<bf16>(0, 64 * 128), bs = shared<bf16>(16384, 128 * 128);
  const auto full = shared<u64>(49152, 1);
  if (tx == 0) mbarrier_init(full, 0, 1), fence_mbarrier_init();
  barrier();
  griddepcontrol_wait();
  if (tx == 0) {
    mbarrier_arrive_expect_tx(full, 0, 2 * (A::PANELS * A::PANEL + B::PANELS * B::PANEL));
    for (int p = 0; p < A::PANELS; ++p) tma_load(as, p * A::PANEL, full, 0, a_map, p * A::WIDTH, 0);
    for (int p = 0; p < B::PANELS; ++p) tma_load(bs, p * B::PANEL, full, 0, b_map, p * B::WIDTH, 0);
  }
  Registers<float, N / 2> accumulator;
  mbarrier_wait(full, 0, 0);
  fence_operand(accumulator);
  wgmma_fence();
#pragma unroll
  for (int k = 0; k < K; k += 16)
    wgmma_ss<N, A::Layout, B::Layout>(accumulator, 0, as, A::offset(k) / 8, bs, B::offset(k) / 8, k > 0);
  wgmma_commit();
  wgmma_wait<0>();
  fence_operand(accumulator);
#pragma unroll
  for (int i = 0; i < N / 2; ++i)
    c[(warp * 16 + lane / 4 + i / 2 % 2 * 8) * N + i / 4 * 8 + lane % 4 * 2 + i % 2] = accumulator.get(i);
"""


def shared_operand(name, matrix, major, width):
    """The tensor that holds a matrix whose columns lie along K, and a struct that says how its panels are laid out."""
    stored = (matrix if major == "K" else matrix.T).contiguous().bfloat16()
    rows, columns = stored.shape
    struct = f"""struct {name} {{
  using Layout = {f"KMajor<{2 * width}>" if major == "K" else f"MNMajor<{width}, {rows}>"};
  static constexpr int WIDTH = {width}, PANEL = {rows * width}, PANELS = {-(-columns // width)};
  static INLINE int offset(int k) {{ return {"k / WIDTH * PANEL + k % WIDTH" if major == "K" else "k * WIDTH"}; }}
}};
"""
    return stored, struct


@pytest.mark.parametrize(
    ("a_major", "a_width", "b_major", "b_width"),
    [("K", 64, "K", 16), ("K", 32, "MN", 64), ("MN", 16, "MN", 32), ("MN", 64, "MN", 16)],
)
def test_wgmma_with_a_layout_for_each_operand(run, a_major, a_width, b_major, b_width):
    a, b, c = random(64, 80).mul(2).round(), random(80, 80).mul(2).round(), poisoned(64, 80)
    a_stored, a_struct = shared_operand("A", a, a_major, a_width)
    b_stored, b_struct = shared_operand("B", b, b_major, b_width)
    parameters = "Global<const bf16> a, Global<const bf16> b, Global<float> c, TENSOR_MAP a_map, TENSOR_MAP b_map"
    code = make_code(parameters, SHARED_OPERANDS, threads=128, preamble=a_struct + b_struct)
    maps = [map_of(0, a_stored, (len(a_stored), a_width)), map_of(1, b_stored, (len(b_stored), b_width))]
    run(code, 1, [a_stored, b_stored, c], maps)
    torch.testing.assert_close(c, a @ b.T, rtol=0, atol=0)


# Named barriers and reductions: two warps fill a buffer with one row after another, and a third adds each to `totals`.

HANDOVER = """
  constexpr int FULL = 1, EMPTY = 15;
  const auto buffer = shared<float>(16, 64);
  griddepcontrol_wait();
  if (warp == 2 && UNLESS(1, true, false)) named_barrier_arrive(EMPTY, 96);
  if (warp == 2 && UNLESS(2, false, true)) named_barrier_arrive(EMPTY, 96);
  for (int row = bx * 3; row < bx * 3 + 3; ++row) {
    if (warp < 2) {
      if (UNLESS(3, true, false)) named_barrier_sync(EMPTY, 96);
      else named_barrier_arrive(EMPTY, 96);
      const float value = x[row * 64 + tx];
      buffer[tx] = value;
      if (UNLESS(4, true, false)) fence_proxy_async();
      named_barrier_arrive(UNLESS(5, FULL, 16) + UNLESS(6, 0, lane % 2), UNLESS(7, 96, 80));
    } else {
      if (UNLESS(9, true, false)) named_barrier_sync(FULL, UNLESS(10, 96, 64));
      else named_barrier_arrive(FULL, 96);
      if (elect_one()) {
        bulk_reduce_add(totals, UNLESS(11, 4, 2) + UNLESS(12, 0, 8), buffer, UNLESS(13, 4, 2) + UNLESS(14, 0, 4),
                        UNLESS(15, 60, 58));
        tma_store_commit();
        if (UNLESS(8, true, false)) tma_store_wait<0>();
      }
      sync_warp();
      named_barrier_arrive(EMPTY, 96);
    }
  }
"""

HANDOVER_MISTAKES = {
    1: r"(?s)deadlock:.*named_barrier_sync at line \d+: named barrier 15 lacks 32 of 96 threads.*barrier 1 lacks 64",
    2: "arrive twice in one phase of named barrier 15",
    3: "arrive twice in one phase|race",
    4: "race .* the bulk reduction .* no fence_proxy_async",
    5: "has the id 16",
    6: "lanes of a warp differ",
    7: "counts 80 threads, which are not whole warps",
    8: "race .* this write may overlap the bulk reduction .* tma_store_wait",
    9: "race .* bulk reduction",
    10: "named barrier 1 counts (64|96) threads .* but (96|64)",
    11: "misaligned .* access to .*totals",
    12: "out-of-bounds access to .*totals",
    13: "misaligned .* access to the shared array",
    14: "out-of-bounds access to the shared array",
    15: "no positive multiple of 16 bytes",
}


def run_handover(run, mistake=0):
    parameters = "Global<const float> x, Global<float> totals, i32 mistake"
    code = make_code(parameters, HANDOVER, threads=96, preamble=unless(run))
    x, totals = random(6, 64), torch.ones(68)
    run(code, 2, [x, totals, mistake], [])
    return x.sum(0), totals


def test_named_barriers_and_reductions(run):
    sums, totals = run_handover(run)
    torch.testing.assert_close(totals, 1 + torch.nn.functional.pad(sums[4:], (4, 4)))


@pytest.mark.parametrize("mistake", HANDOVER_MISTAKES)
def test_mistake_with_named_barriers_or_reductions_traps(mistake):
    with pytest.raises(emulator.Trap, match=HANDOVER_MISTAKES[mistake]):
        run_handover(run_on_emulator, mistake)


def test_ballot_and_its_bits(run):
    body = """const i32 mask = ballot(masks[warp] >> lane & 1);
  out[3 * tx] = mask, out[3 * tx + 1] = population_count(mask), out[3 * tx + 2] = lowest_set_bit(mask);"""
    code = make_code("Global<const i32> masks, Global<i32> out", f"griddepcontrol_wait();\n{body}", threads=128)
    want = torch.tensor([[0, 0, -1], [-1, 32, 0], [-(2**31), 1, 31], [0b1011000, 3, 3]], dtype=torch.int32)
    out = torch.full((4, 32, 3), 77, dtype=torch.int32)
    run(code, 1, [want[:, 0].contiguous(), out], [])
    assert torch.equal(out, want[:, None].expand_as(out))
