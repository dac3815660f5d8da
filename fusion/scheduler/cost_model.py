"""The constants with which a target's GEMM kernels are estimated. `gemm/cost.py` has the formulas."""

from dataclasses import dataclass
from typing import Annotated, get_args, get_type_hints

SHARE = "share"
"""The unit of a constant that lies between 0 and 1."""


@dataclass(frozen=True)
class CostModel:
    """Each constant is positive, and is annotated with its unit. `benchmarks/costs` refits them."""

    dram_bytes: Annotated[float, "bytes/cycle"]
    """The rate at which the whole device reads or writes DRAM."""
    l2_bytes: Annotated[float, "bytes/cycle"]
    """The rate at which the whole device reads L2."""
    tma_bytes: Annotated[float, "bytes/cycle"]
    """The rate at which TMA fills the shared memory of one SM."""
    shared_bytes: Annotated[float, "bytes/cycle"]
    """The rate at which the MMAs of one SM read their operands from shared memory."""
    mma_elements: Annotated[float, "elements/cycle"]
    """The rate at which one SM adds a whole k-tile to accumulator elements."""
    epilogue_instructions: Annotated[float, "instructions/cycle"]
    """The rate at which one SM could run the epilogue's instructions with no stalls, counted for single elements."""
    staged_bytes: Annotated[float, "bytes/cycle"]
    """The rate at which one SM's epilogue moves data through shared memory and TMA."""
    direct_bytes: Annotated[float, "bytes/cycle"]
    """The rate at which one SM's epilogue moves data with the threads' own loads and stores."""
    split_k_elements: Annotated[float, "elements/cycle"]
    """The rate at which CTAs that split K send accumulator elements to each other."""

    launch: Annotated[float, "cycles/launch"]
    cluster_launch: Annotated[float, "cycles/launch"]
    """The further time to launch a kernel that has clusters."""
    tma_latency: Annotated[float, "cycles"]
    shortest_k_tile: Annotated[float, "cycles/k-tile"]
    """The time of the mainloop's own instructions."""
    peer_release: Annotated[float, "cycles/k-tile"]
    """The further time of those instructions for each other CTA that loads into the same stages."""
    box: Annotated[float, "cycles/box"]
    """The time for TMA to start on a box."""
    box_row: Annotated[float, "cycles/row"]
    """The time for TMA to ask for one row of a box, however short."""
    zero_filled_row: Annotated[float, "cycles/row"]
    """The further time for each row of a K-major box that lies outside its tensor."""
    zero_filled_column: Annotated[float, "cycles/column"]
    """The same for each column of an MN-major box."""
    partial_line: Annotated[float, "factor"]
    """L2's time for a byte of a cache line that a row touches but does not use, over that for a byte that it uses."""
    partial_sector: Annotated[float, "bytes/row"]
    """The further load on L2 of a row that starts inside a 32-byte sector."""
    gathered_line: Annotated[float, "cycles/line"]
    """The time for each 128 bytes of an operand that warps gather."""
    epilogue_start: Annotated[float, "cycles/tile"]
    subtile: Annotated[float, "cycles/subtile"]
    """The time to store an epilogue subtile through shared memory."""
    subtile_input: Annotated[float, "cycles/subtile"]
    """The time to wait for a subtile's inputs, if the epilogue has one stage."""
    split_k_barriers: Annotated[float, "cycles/tile"]
    promotion_latency: Annotated[float, "cycles/slice"]
    """The time from the end of a slice's MMAs to the start of the next slice's, without the additions."""
    promotion_k_tile: Annotated[float, "cycles/k-tile"]
    """The time that tensor cores idle for each k-tile of a mainloop with promotion."""
    promotion_column: Annotated[float, "cycles/column"]
    """The time to promote one column of an MMA tile, if the columns share B's scales."""
    scaled_column: Annotated[float, "cycles/column"]
    """The time to promote one column that has its own scale, without reading that scale."""
    cp_async_stall: Annotated[float, "cycles/copy"]
    """The time that tensor cores lose for each `cp.async` of a warp."""
    dequantizing_issue: Annotated[float, "cycles/instruction"]
    """The time that one of an SM's schedulers spends on a warp's instruction, as threads dequantise a weight."""
    dequantizing_latency: Annotated[float, "cycles/instruction"]
    """The time from one such instruction of a warp to its next."""
    dequantizing_stall: Annotated[float, SHARE]
    """The share of the time to issue them that the tensor cores lose."""
    pingpong_contention: Annotated[float, SHARE]
    """The share of an epilogue's time that it takes from the other warpgroup's mainloop."""
    epilogue_stalls: Annotated[float, "factor"]
    """The time that a lone warp waits for its own results in an epilogue, over the time that it issues."""

    shared_power: Annotated[float, SHARE]
    """The share of the device's power limit that the MMAs draw when they read shared memory at its full rate."""
    l2_power: Annotated[float, SHARE]
    """The share that L2 draws at its full rate."""
    dram_power: Annotated[float, SHARE]
    """The share that DRAM draws at its full rate."""
    epilogue_power: Annotated[float, SHARE]
    """The share that the SMs draw while all of them run epilogues."""


def units() -> dict[str, str]:
    """The unit of each constant of `CostModel`, by its name."""
    return {name: get_args(hint)[1] for name, hint in get_type_hints(CostModel, include_extras=True).items()}


HOPPER_COSTS = CostModel(
    dram_bytes=2470,
    l2_bytes=9170,
    tma_bytes=72,
    shared_bytes=106,
    mma_elements=25.4,
    epilogue_instructions=314,
    staged_bytes=40,
    direct_bytes=10,
    split_k_elements=4.1,
    launch=3200,
    cluster_launch=170,
    tma_latency=1650,
    shortest_k_tile=88,
    peer_release=13,
    box=34,
    box_row=1.37,
    zero_filled_row=3.85,
    zero_filled_column=2.3,
    partial_line=1.03,
    partial_sector=210,
    gathered_line=4.8,
    epilogue_start=64,
    subtile=98,
    subtile_input=490,
    split_k_barriers=1650,
    promotion_latency=98,
    promotion_k_tile=88,
    promotion_column=1.13,
    scaled_column=0.22,
    cp_async_stall=38,
    dequantizing_issue=1.96,
    dequantizing_latency=2.98,
    dequantizing_stall=0.17,
    pingpong_contention=0.24,
    epilogue_stalls=1,
    shared_power=0.25,
    l2_power=0.37,
    dram_power=0.59,
    epilogue_power=0.63,
)
"""These are fitted to the timings of 1,700 configurations on an H200 and an H100, in cycles of 1,755 MHz.

The rate of DRAM is the H200's. The rates of the SMs are those that they sustain at the power limit.
"""
