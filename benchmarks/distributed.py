"""On CPU ranks: a parallel transformer block against eager DTensor, the cost of a cached call, and that of planning."""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, parallel

from examples.parallel_block import EPS, HEAD, SHARDED_DIMS, define_block, random_weights, weight_shapes
from fusion import DataType, FusionDefinition, ParallelType, multidevice

SIZES = ((1, 16, 256, 768), (2, 128, 512, 1536), (2, 512, 1024, 2816))
"""Batch, sequence, width and hidden features."""
WORLDS = (8, 1024)
CALLS_A_TURN = 500
"""Enough to hide how far apart the ranks leave the barrier before a turn."""


class Attention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(width, width, bias=False) for _ in range(4))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = (each(x).unflatten(-1, (-1, HEAD)).transpose(1, 2) for each in (self.q, self.k, self.v))
        return self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))


class Mlp(nn.Module):
    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.gate, self.up = (nn.Linear(width, hidden, bias=False) for _ in range(2))
        self.down = nn.Linear(hidden, width, bias=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.down(F.silu(self.gate(x)) * self.up(x))


class Block(nn.Module):
    def __init__(self, weights: dict[str, torch.Tensor]) -> None:
        super().__init__()
        hidden, width = weights["up"].shape
        self.norm1, self.norm2 = (nn.RMSNorm(width, EPS) for _ in range(2))
        self.attention, self.mlp = Attention(width), Mlp(width, hidden)
        for name, parameter in self.named_parameters():
            parameter.data = weights[name.split(".")[-2]]

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = x + self.attention(self.norm1(x))
        return y + self.mlp(self.norm2(y))


def with_dtensors(block: Block, sequence_parallel: bool) -> nn.Module:
    """Parallelises the block by PyTorch's own recipe, which needs the same collectives as ours."""
    plan: dict[str, parallel.ParallelStyle] = {}
    if sequence_parallel:
        gather = parallel.PrepareModuleInput(input_layouts=Shard(1), desired_input_layouts=Replicate())
        plan = {"norm1": parallel.SequenceParallel(), "norm2": parallel.SequenceParallel()}
        plan |= {"attention": gather, "mlp": gather}
    plan |= {name: parallel.ColwiseParallel() for name in ("attention.[qkv]", "mlp.gate", "mlp.up")}
    layout = Shard(1) if sequence_parallel else None
    plan |= {name: parallel.RowwiseParallel(output_layouts=layout) for name in ("attention.out", "mlp.down")}
    return parallel.parallelize_module(block, init_device_mesh("cpu", (dist.get_world_size(),)), plan)


def take_turns(runs: list[Callable[[], object]], seconds: float) -> list[list[float]]:
    """Lists the times of each function. Their calls alternate, so that all meet the same noise."""
    times: list[list[float]] = [[] for _ in runs]
    deadline, goes_on = time.perf_counter() + seconds, torch.ones(())
    while goes_on:
        for run, own in zip(runs, times):
            dist.barrier()
            start = time.perf_counter()
            run()
            own.append(time.perf_counter() - start)
        goes_on.fill_(time.perf_counter() < deadline or len(times[0]) < 5)
        dist.broadcast(goes_on, 0)
    return times


@torch.no_grad()
def compare(size: tuple[int, ...], sequence_parallel: bool, seconds: float) -> str:
    (batch, length, width, hidden), mesh = size, multidevice.DeviceMesh(range(dist.get_world_size()))
    torch.manual_seed(0)
    x, weights = torch.randn(batch, length, width), random_weights(width, hidden)
    fd = define_block(mesh, width, hidden, DataType.Float, sequence_parallel=sequence_parallel)
    inputs = [multidevice.shard_tensor(*each) for each in zip((x, *weights.values()), fd.fusion.inputs())]
    eager = with_dtensors(Block(weights), sequence_parallel)
    torch.testing.assert_close(fd.execute(inputs)[0], eager(inputs[0]), rtol=1e-3, atol=1e-3)

    ours, theirs = take_turns([lambda: fd.execute(inputs), lambda: eager(inputs[0])], seconds)
    low, middle, high = statistics.quantiles([a / b for a, b in zip(ours, theirs)], n=4)
    name = "tensor and sequence" if sequence_parallel else "tensor"
    medians = (f"{statistics.median(each) * 1e3:.2f}" for each in (ours, theirs))
    return f"| {name} | {batch} x {length} x {width} | {' | '.join(medians)} | {middle:.2f} | {low:.2f} to {high:.2f} |"


def block_table(seconds: float) -> list[str]:
    rows = [compare(size, sequence_parallel, seconds) for sequence_parallel in (False, True) for size in SIZES]
    return [
        "| Parallelism | Input | fusion, ms | DTensor, ms | Ratio | Quartiles |",
        "|---|---|---:|---:|---:|---|",
        *rows,
    ]


def cached_calls(*, is_sharded: bool, reduces: bool) -> Callable[[], object]:
    """Repeats a call on 16 floats, so that nearly all of its time is overhead."""
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1], contiguity=True)
        fd.add_output(fd.ops.sum(x, [0]) if reduces else fd.ops.neg(x))
        if is_sharded:
            x.set_device_mesh(multidevice.DeviceMesh(range(dist.get_world_size())))
            x.outer_split(0, dist.get_world_size()).axis(0).parallelize(ParallelType.mesh_x)
    inputs = [torch.ones(16)]
    fd.execute(inputs)
    return lambda: [fd.execute(inputs) for _ in range(CALLS_A_TURN)]


def call_table(seconds: float) -> list[str]:
    runs = {
        "Not sharded": cached_calls(is_sharded=False, reduces=False),
        "Sharded, no collective": cached_calls(is_sharded=True, reduces=False),
        "Sharded, one all-reduce": cached_calls(is_sharded=True, reduces=True),
    }
    times = take_turns(list(runs.values()), seconds)
    each_call = [[seconds / CALLS_A_TURN * 1e6 for seconds in own] for own in times]
    rows = (f"| {name} | {statistics.median(own):.1f} | {min(own):.1f} |" for name, own in zip(runs, each_call))
    return ["| Cached call | Median, µs | Least, µs |", "|---|---:|---:|", *rows]


TABLES = {"block": block_table, "call": call_table}


def run_rank(rank: int, ranks: int, folder: str, tables: list[str], seconds: float) -> None:
    torch.set_num_threads(max(torch.get_num_threads() // ranks, 1))
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=ranks)
    for name in tables:
        lines = TABLES[name](seconds)
        if rank == 0:
            print(*lines, sep="\n", end="\n\n")
    dist.destroy_process_group()


def planning_seconds(ranks: int) -> float:
    """The processor time to record the block and plan one rank, which has one head, once the kernels are cached."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=ranks - 1, world_size=ranks)
    width, hidden = HEAD * ranks, 8 * ranks
    inputs = [torch.zeros(1, 2, width)]
    for shape, dim in zip(weight_shapes(width, hidden).values(), SHARDED_DIMS.values()):
        inputs.append(torch.zeros([size // ranks if at == dim else size for at, size in enumerate(shape)]))
    start = time.process_time()
    define_block(multidevice.DeviceMesh(range(ranks)), width, hidden, DataType.Float).explain(inputs)
    seconds = time.process_time() - start
    dist.destroy_process_group()
    return seconds


def compare_planning() -> None:
    rounds = [[planning_seconds(ranks) for ranks in WORLDS] for _ in range(8)]
    few, many = map(min, zip(*rounds[1:]))  # The first round compiles.
    print(f"Planning {WORLDS[0]} ranks: {few * 1e3:.0f} ms; {WORLDS[1]}: {many * 1e3:.0f} ms; ratio {many / few:.2f}")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=(*TABLES, "planning"))
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=5.0, help="for each size")
    options = parser.parse_args(argv)
    if tables := [name for name in TABLES if options.only in (None, name)]:
        with tempfile.TemporaryDirectory() as folder:
            torch.multiprocessing.spawn(run_rank, (options.ranks, folder, tables, options.seconds), options.ranks)
    if options.only in (None, "planning"):
        compare_planning()


if __name__ == "__main__":
    main()
