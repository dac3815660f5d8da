"""How planning grows from 1,000 ops to 10,000, and whether memory stays flat over calls whose shapes keep changing."""

import argparse
import gc
import mmap
import random
import time
from pathlib import Path
from unittest import mock

import torch

from fusion import FusionDefinition, ops

OPS = (1_000, 10_000)
REPEATS = 3


def elementwise(x, first, step):
    return (ops.sin, lambda x: ops.add(x, first), lambda x: ops.mul(x, 1 + random.random()))[step % 3](x)


def with_reductions(x, first, step):
    """A link of a chain in which, of every 20 ops, one sums a row and the next subtracts that sum from it."""
    return ops.sub(x, ops.sum(x, [1], True)) if step % 19 == 0 else elementwise(x, first, step)


def shifting(x, first, step):
    """Slices and pads in turn, so that each size is an expression of all the earlier ones."""
    return ops.pad(x, [0, 1]) if step % 2 else ops.slice(x, [0, 1], first.shape())


def planning_seconds(link, count: int) -> float:
    """The time from a recorded definition to CUDA source. Random constants keep every kernel distinct."""
    with FusionDefinition(backend="cuda") as fd:
        x = first = fd.define_tensor([-1, -1], contiguity=True)
        for step in range(count):
            x = link(x, first, step)
        fd.add_output(x)
    with mock.patch("fusion.runtime.executor.compile_all"):
        start = time.process_time()
        fd.explain([torch.empty(64, 512)])
        return time.process_time() - start


def megabytes(device: str) -> str:
    gc.collect()
    resident = int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE
    on_gpu = f", device {torch.cuda.memory_reserved() / 2**20:.0f} MB" if device == "cuda" else ""
    return f"host {resident / 2**20:.0f} MB{on_gpu}"


def report_memory(device: str, calls: int) -> None:
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1, -1], contiguity=True)
        fd.add_output(ops.sub(x, ops.sum(x, [1], True)))
    memory = torch.randn(500 * 500, device=device)
    for call in range(1, calls + 1):
        rows, width = random.randint(1, 500), random.randint(1, 500)
        fd.execute([memory[: rows * width].view(rows, width)])
        if call % (calls // 5) == 0:
            print(f"after {call:,} calls: {megabytes(device)}", flush=True)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu", choices=("cuda", "cpu"))
    parser.add_argument("--calls", type=int, default=100_000)
    options = parser.parse_args(argv)
    random.seed(0)
    report_memory(options.device, options.calls)
    for link in (elementwise, with_reductions, shifting):
        few, many = (min(planning_seconds(link, count) for _ in range(REPEATS)) for count in OPS)
        print(f"{link.__name__}: {OPS[0]:,} ops {few:.2f} s; {OPS[1]:,} ops {many:.2f} s; ratio {many / few:.1f}")


if __name__ == "__main__":
    main()
