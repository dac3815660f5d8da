"""The emulator's collectives and traps, on small kernels."""

import dataclasses
import functools
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from fusion.backends.code import CompileError, KernelCode
from fusion.backends.emulator import EmulatedKernel, Trap, compile_library, compile_runtime, toolchain

runtime = functools.cache(compile_runtime)


def make_code(
    body, *, block=(64, 1, 1), cluster=1, signature="Global<const float> in, Global<float> out", formats="PP"
):
    source = f"""#include "prelude.cuh"
KERNEL(2048, 1) CLUSTER({cluster}) void probe({signature}) {{
  const i32 tx = threadIdx.x, bx = blockIdx.x;
  Shared<float> tile = shared<float>(0, 64);
  Registers<float, 8> held;
  {body}
}}"""
    return KernelCode("probe", source, formats, block, cluster, shared_bytes=256)


def build(body, **options):
    code = make_code(body, **options)
    return EmulatedKernel(compile_library(code), code, runtime())


def apply(kernel, x, grid=(1, 1, 1)):
    out = torch.full_like(x, torch.nan)
    kernel.launch(grid, [x, out])
    return out


REVERSE = "tile[tx] = in[bx * 64 + tx]; barrier(); out[bx * 64 + tx] = tile[63 - tx];"
CLUSTER_SYNC = "cluster_arrive(); cluster_wait();"


def test_every_thread_of_a_grid_runs_with_its_own_indices():
    kernel = build(
        """const u32 block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
        const u32 i = ((block * blockDim.z + threadIdx.z) * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
        out[i] = in[i] + i;""",
        block=(5, 3, 2),
    )
    x = torch.randn(30 * 24)
    assert torch.equal(apply(kernel, x, (2, 3, 4)), x + torch.arange(len(x)))


def test_scalars_arrive_intact():
    kernel = build(
        "out[0] = a; out[1] = b; out[2] = c; out[3] = d; out[4] = e; out[5] = f;",
        signature="Global<double> out, bool a, i32 b, i64 c, u64 d, float e, double f",
        formats="P?iqQfd",
    )
    values = [True, -7, -(2**40), 2**63, 1.5, 0.1]
    out = torch.zeros(6, dtype=torch.float64)
    kernel.launch((1, 1, 1), [out, *values])
    assert out.tolist() == values
    with pytest.raises(TypeError, match=r"parameter 2 \(b\).*cannot hold 2147483648"):
        kernel.launch((1, 1, 1), [out, True, 2**31, *values[2:]])


def test_barrier_orders_shared_memory():
    x = torch.randn(3, 64)
    assert torch.equal(apply(build(REVERSE), x, (3, 1, 1)), x.flip(1))


def test_warps_follow_the_linear_thread_index_and_may_be_partial():
    kernel = build(
        """const i32 i = threadIdx.y * 16 + tx;
        float sum = in[i];
        for (int mask = 8; mask; mask /= 2) sum += shuffle_xor(sum, mask);
        out[i] = sum + shuffle(in[i], 3);""",
        block=(16, 3, 1),
    )
    x = torch.randint(100, (3, 16)).float()
    assert torch.equal(apply(kernel, x), (x.sum(1) + x[[0, 0, 2], 3])[:, None].expand(3, 16))


def test_shared_elements_are_operands_like_any_other():
    kernel = build(
        """tile[tx] = in[tx]; barrier();
        out[tx] = maximum(tile[0], tile[1]) + minimum(tile[2], 5.0f) + maximum(5.0f, tile[3]) + fabs(tile[4])
                + convert<i32>(tile[5]) + shuffle(tile[tx], 0) + bit_cast<float>(tile[6]) + (tx ? tile[7] : 0.0f);"""
    )
    x = torch.randint(10, (64,)).float()
    common = x[:2].max() + x[2].clamp(max=5) + x[3].clamp(min=5) + x[4:7].sum()
    assert torch.equal(apply(kernel, x), common + x[::32].repeat_interleave(32) + x[7] * (torch.arange(64) > 0))


def test_blocks_of_a_cluster_exchange_values():
    kernel = build(
        f"""cluster_arrive_relaxed(); cluster_wait();
        store_remote(tile, tx, (bx + 1) % 4, in[bx * 64 + tx]); {CLUSTER_SYNC}
        const float first = tile[63 - tx]; {CLUSTER_SYNC}
        store_remote(tile, tx, (bx + 1) % 4, first); {CLUSTER_SYNC}
        out[bx * 64 + tx] = tile[tx];""",
        cluster=4,
    )
    x = torch.randn(2, 4, 64)
    assert torch.equal(apply(kernel, x, (8, 1, 1)), x.roll(2, 1).flip(2))


FAULTS = {
    "read past the end": ("out[tx] = in[tx + 1];", r"thread \(63, 0, 0\): out-of-bounds .* 0 \(in\) at offset 64"),
    "write before the start": ("out[tx - 1] = 0;", r"out-of-bounds .* 1 \(out\) at offset -1"),
    "offset that wraps in bytes": ("out[1ll << 62] = 0;", "out-of-bounds"),
    "vector across the end": ("load_vector<8>(held, 0, in, 60);", r"out-of-bounds .* offset 60 \(8 wide\)"),
    "misaligned vector": ("store_vector<4>(out, 2, held, 0);", r"misaligned 16-byte .* \(out\) at offset 2"),
    "shared past the end": ("tile[tx + 1] = 0;", "out-of-bounds .* shared array .* offset 64"),
    "shared array past the end": ("shared<float>(4, 64)[0] = 0;", "do not fit the launch's 256 bytes"),
    "misaligned shared": ("shared<double>(4, 2)[0] = 0;", "misaligned 8-byte"),
    "register index": ("held.set(tx, 0);", r"thread \(8, 0, 0\): register index 8"),
    "register vector": ("load_vector<4>(held, 2, in, 0);", "register index 2 is misaligned"),
    "assumption": ("ASSUME(tx < 32);", r"thread \(32, 0, 0\): false assumption: tx < 32"),
    "index too large": ("checked_index(tx, 10, true);", "index 10 is out of bounds for extent 10"),
    "index negative": ("checked_index(-1, 10, tx == 5);", r"thread \(5, 0, 0\): index -1"),
    "two barriers": ("if (tx < 32) barrier();\nelse barrier();", "divergent barrier: .* line 7, .* line 6"),
    "exit before a barrier": ("if (tx > 0) barrier();", r"divergent barrier: .* thread \(0, 0, 0\) has exited"),
    "exit during a barrier": ("if (tx < 63) barrier();", r"divergent barrier: .* thread \(63, 0, 0\) has exited"),
    "two shuffles": ("if (tx % 2) shuffle(tx, 0);\nelse shuffle(tx, 0);", "divergent shuffle"),
    "exit before a shuffle": ("if (tx != 40) shuffle_xor(tx, 1);", r"divergent shuffle: .*\(40, 0, 0\) has exited"),
    "deadlock": ("if (tx == 0) barrier(); else shuffle(tx, 0);", "deadlock: .* barrier .* shuffle"),
    "read after write": ("tile[tx] = 1; out[tx] = tile[0];", r"race .* reads offset 0, .*\(0, 0, 0\) wrote"),
    "write after write": ("tile[0] = 1;", "race .* writes offset 0, .* wrote"),
    "write after read": ("tile[tx] = 1; barrier(); out[tx] = tile[63 - tx]; tile[tx] = 2;", "race"),
    "write by the last reader": (
        "tile[tx] = 1; barrier(); out[tx] = tile[0]; if (tx == 62) tile[0] = 2;",
        "race .* writes offset 0, .* read",
    ),
    "shuffle is no fence": ("tile[tx] = 1; shuffle(tx, 0); out[tx] = tile[tx ^ 1];", "race"),
    "never written": ("if (tx) tile[tx] = 1; barrier(); out[tx] = tile[tx];", "offset 0, which was never written"),
    "written by an earlier block": ("if (bx == 0) tile[tx] = 1; else out[tx] = tile[tx];", r"block \(1.*never written"),
}

CLUSTER_FAULTS = {
    "target not started": (f"store_remote(tile, tx, 1 - bx, 1); {CLUSTER_SYNC}", "may not have started"),
    "target 0 exits": (f"{CLUSTER_SYNC} if (bx == 1) store_remote(tile, tx, 0, 1);", "has exited"),
    "target 1 exits": (f"{CLUSTER_SYNC} if (bx == 0) store_remote(tile, tx, 1, 1);", "has exited"),
    "no such rank": (f"{CLUSTER_SYNC} store_remote(tile, tx, 2, 1);", "rank 2 in a cluster of 2"),
    "relaxed arrival": (
        f"""{CLUSTER_SYNC} store_remote(tile, tx, 1 - bx, 1);
        cluster_arrive_relaxed(); cluster_wait(); out[tx] = tile[tx];""",
        "race",
    ),
    "block barrier only": (
        f"{CLUSTER_SYNC} store_remote(tile, tx, 1 - bx, 1); barrier(); if (bx) out[tx] = tile[tx]; {CLUSTER_SYNC}",
        "race|never written",
    ),
    "wait alone": ("cluster_wait();", "deadlock: .* follows no arrival"),
    "two arrivals": ("cluster_arrive(); cluster_arrive();", "second cluster arrival"),
    "block stays away": (f"if (bx == 0) {{ {CLUSTER_SYNC} }}", r"divergent cluster barrier: .* block \(1, 0, 0\)"),
}


@pytest.mark.parametrize("fault", [*FAULTS, *CLUSTER_FAULTS])
def test_fault_traps(fault):
    body, message = (FAULTS | CLUSTER_FAULTS)[fault]
    kernel = build(body, cluster=2 if fault in CLUSTER_FAULTS else 1)
    with pytest.raises(Trap, match=rf"^kernel probe, (?=block \(\d, 0, 0\), thread \().*(?:{message})"):
        apply(kernel, torch.zeros(64), (2, 1, 1))


def test_shuffle_from_a_lane_that_does_not_exist_traps():
    with pytest.raises(Trap, match="reads lane 16 of a warp of 8"):
        apply(build("shuffle_xor(tx, 16);", block=(40, 1, 1)), torch.zeros(1))


def test_span_follows_sizes_and_strides():
    kernel = build("out[0] = in[i];", signature="Global<const float> in, Global<float> out, i32 i", formats="PPi")
    storage, out = torch.arange(100.0), torch.zeros(1)
    view = storage.view(10, 10)[1:4, 2:5]
    kernel.launch((1, 1, 1), [view, out, 22])
    assert out.item() == view[-1, -1]
    for tensor, offset in [(view, 23), (view, -1), (storage[:1].expand(5), 1), (storage[:0], 0)]:
        with pytest.raises(Trap, match="out-of-bounds"):
            kernel.launch((1, 1, 1), [tensor, out, offset])


@pytest.mark.parametrize(
    ("options", "grid", "message"),
    [
        ({"block": (64, 32, 1)}, (1, 1, 1), "2048 threads"),
        ({}, (1, 65536, 1), "grid y is 65536"),
        ({}, (1, 1, 65536), "grid z is 65536"),
        ({}, (0, 1, 1), "grid x is 0"),
        ({"cluster": 2}, (3, 1, 1), "not a multiple"),
    ],
)
def test_launch_limits(options, grid, message):
    with pytest.raises(Trap, match=message):
        apply(build("", **options), torch.zeros(1), grid)


def test_wrong_arguments_are_named():
    kernel, x = build(""), torch.zeros(1)
    with pytest.raises(TypeError, match="takes 2 arguments, but got 1"):
        kernel.launch((1, 1, 1), [x])
    with pytest.raises(TypeError, match=r"\(out\) must be a tensor"):
        kernel.launch((1, 1, 1), [x, 3])
    with pytest.raises(ValueError, match=r"\(in\) is on meta"):
        kernel.launch((1, 1, 1), [x.to("meta"), x])


def test_launches_survive_traps_in_other_python_threads():
    kernel = build(REVERSE)

    def trap_then_run(_):
        x = torch.randn(50, 64)
        with pytest.raises(Trap, match=r"block \(49, 0, 0\), thread \(40, 0, 0\)"):
            apply(kernel, x.flatten()[:-24], (50, 1, 1))
        return torch.equal(apply(kernel, x, (50, 1, 1)), x.flip(1))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(trap_then_run, range(32)))


def test_integer_faults_do_not_end_the_process():
    kernel = build(
        "out[0] = quotient(a, b); out[1] = truncated_mod(a, b); out[2] = floored_div(a, b); out[3] = a - 1 > a;",
        signature="Global<i32> out, i32 a, i32 b",
        formats="Pii",
    )
    out = torch.ones(4, dtype=torch.int32)
    kernel.launch((1, 1, 1), [out, 5, 0])
    kernel.launch((1, 1, 1), [out, -(2**31), -1])
    assert out.tolist() == [-(2**31), 0, -(2**31), 1]


def test_portable_fibers_and_cxx(monkeypatch):
    default = toolchain()
    monkeypatch.setenv("CXX", os.environ.get("CXX", "c++") + " -DUSE_UCONTEXT")
    assert toolchain() != default
    portable, code, x = compile_runtime(), make_code(REVERSE), torch.randn(64)
    assert b"swapcontext" in portable
    assert torch.equal(apply(EmulatedKernel(compile_library(code), code, portable), x), x.flip(0))


def test_compile_errors_give_the_cause(monkeypatch):
    with pytest.raises(CompileError, match=r"probe\.cu:6.*nonsense"):
        compile_library(make_code("nonsense;"))
    with pytest.raises(CompileError, match="differ in a scalar's type"):
        compile_library(make_code("", signature="i32 n", formats="q"))
    with pytest.raises(CompileError, match="more threads than KERNEL allows"):
        compile_library(make_code("", block=(4096, 1, 1)))
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setenv("PATH", "")
    with pytest.raises(CompileError, match=r"Install g\+\+"):
        compile_library(make_code(""))


def test_only_a_steady_tensor_may_be_loaded_before_the_wait():
    code = make_code("const float early = in[tx]; griddepcontrol_wait(); out[tx] = early;")
    binary, x = compile_library(code), torch.randn(64)
    plain, steady = (
        EmulatedKernel(binary, dataclasses.replace(code, starts_early=True, steady=each, written=(1,)), runtime())
        for each in ((), (0,))
    )
    with pytest.raises(Trap, match=r"\(in\) before griddepcontrol_wait"):
        apply(plain, x)
    out = apply(steady, x)
    assert torch.equal(out, x)
    with pytest.raises(Trap, match="which the previous launch wrote, before griddepcontrol_wait"):
        apply(steady, out)
