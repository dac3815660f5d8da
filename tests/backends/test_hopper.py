"""hopper.cuh against torch, on the emulator and on a Hopper GPU, and the misuses that the emulator traps."""

import functools

import pytest
import torch

from fusion.backends import emulator
from fusion.backends.code import KernelCode, MapLayout
from fusion.backends.cuda import nvrtc

NAMES = {torch.bfloat16: "bf16", torch.float16: "f16", torch.float32: "float"}
HEADER = '#include "prelude.cuh"\n#include "matmul.cuh"\n'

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
    return KernelCode("probe", source, formats, (threads, 1, 1), cluster, shared_bytes, maps=maps)


def map_of(position, view, box, **options):
    """`box` is outermost first, as torch's shapes are."""
    size = view.itemsize
    strides = tuple(stride * size for stride in reversed(view.stride()[:-1]))
    return MapLayout(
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
  const i32 rank = bx % 2, across = (n + 127) / 128, tiles = (m + 255) / 256 * across, steps = (k + 63) / 64;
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
      for (i32 step = 0; step < steps; ++step, ++use) {
        const i32 s = use % STAGES, top = tile / across * 256 + rank * 128, left = tile % across * 128;
        if (UNLESS(6, true, false)) mbarrier_wait(empty, s, use / STAGES % 2 ^ 1);
        mbarrier_arrive_expect_tx(full, s, UNLESS(7, 32768, 16384) + UNLESS(8, 0, 16));
        tma_load(as, s * 8192, full, s, a_map, step * 64, top);
        tma_load_multicast<3>(bs, s * 8192 + rank * 4096, full, s, b_map, step * 64, left + rank * 64);
        tma_prefetch(a_map, step * 64 + 64, top);
      }
    for (int s = 0; s < UNLESS(9, STAGES, 0); ++s, ++use) mbarrier_wait(empty, use % STAGES, use / STAGES % 2 ^ 1);
    return;
  }
  setmaxnreg_inc<232>();
  const auto release = [&](i32 use) { if (lane < 2) mbarrier_arrive_remote(empty, use % STAGES, lane); };
  for (i32 tile = bx / 2; tile < tiles; tile += gridDim.x / 2) {
    Registers<float, 64> sums;
    for (i32 step = 0; step < steps; ++step, ++use) {
      const i32 s = use % STAGES;
      if (UNLESS(10, true, warp != 6)) mbarrier_wait(full, s, use / STAGES % 2);
      fence_operand(sums);
      if (UNLESS(11, true, false)) wgmma_fence();
#pragma unroll
      for (int at = 0; at < 8; at += 2)
        wgmma_ss<128, 0, 0, 128>(sums, 0, as, s * 1024 + (warp / 4 - 1) * 512 + at, bs, s * 1024 + at, step + at > 0);
      wgmma_commit();
      if (UNLESS(12, true, false)) wgmma_wait<1>();
      if (step > 0) release(use - 1);
    }
    if (UNLESS(13, false, true)) sums.set(0, 1.0f);
    wgmma_wait<0>();
    fence_operand(sums);
    release(use - 1);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      Registers<float, 32> fragment;
#pragma unroll
      for (int i = 0; i < 32; ++i) fragment.set(i, sums.get(half * 32 + i));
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
    7: "race .* the product .* the load|deadlock|one too many",
    8: "(?s)deadlock:.* lacks 0 of 1 arrivals, and 16 bytes",
    9: "remote arrival.* has exited|has exited .* remote arrival",
    10: "race .* the product .* the load .* no mbarrier_wait",
    11: "no wgmma_fence",
    12: "race .* the load .* the product .* no wgmma_commit and wgmma_wait",
    13: "overwritten before the wgmma_wait",
    14: "race .* this write may overlap the store .* tma_store_wait",
    15: "race .* this write may overlap the store",
    16: "race .* the store .* no fence_proxy_async",
    17: "race .* the store .* wrote, with no barrier",
    18: "race .* this write may overlap the store",
    19: "has exited with no tma_store_commit and tma_store_wait since the store",
}


def run_pipeline(run, m, n, k, mistake=0):
    # The mistake is an argument, so that one compilation serves all.
    tensors = "Global<const bf16> a, Global<const bf16> b, Global<bf16> c"
    parameters = f"{tensors}, i32 m, i32 n, i32 k, i32 mistake, TENSOR_MAP a_map, TENSOR_MAP b_map, TENSOR_MAP c_map"
    choice = "(mistake == number ? wrong : right)" if run is run_on_emulator else "(right)"
    preamble = f"#define UNLESS(number, right, wrong) {choice}"
    code = make_code(parameters, PIPELINE, threads=384, cluster=2, shared_bytes=82048, preamble=preamble)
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
