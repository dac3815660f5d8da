"""The constants with which a target's GEMM kernels are estimated. `gemm/cost.py` has the formulas."""

from dataclasses import dataclass, replace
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
    """The rate at which TMA, or without it `cp.async`, fills the shared memory of one SM."""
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
    """The time from the start of an asynchronous load until its data can be read."""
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
    partial_input_line: Annotated[float, "cycles/line"]
    """The further wait for inputs whose subtiles have rows shorter than a cache line, for each line's worth unused."""
    split_k_barriers: Annotated[float, "cycles/tile"]
    promotion_latency: Annotated[float, "cycles/slice"]
    """The time from the end of a slice's MMAs to the start of the next slice's, without the additions."""
    promotion_k_tile: Annotated[float, "cycles/k-tile"]
    """The time that tensor cores idle for each k-tile of a mainloop with promotion."""
    promotion_mma_tiles: Annotated[float, "cycles/k-tile"]
    """The further idle time if a warpgroup has several MMA tiles, and the columns share B's scales."""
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
    idle_wave: Annotated[float, SHARE]
    """The share of a partial wave's idle time that is regained, as idle SMs leave L2 and DRAM to the others."""
    multicast_hindrance: Annotated[float, SHARE]
    """The most that multicast of the smaller operand slows the stream of the larger one."""
    pingpong_contention: Annotated[float, SHARE]
    """The share of an epilogue's time that it takes from the mainloop of the other warpgroup, or other CTA."""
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
    dram_bytes=2330,
    l2_bytes=8450,
    tma_bytes=69,
    shared_bytes=105,
    mma_elements=25.2,
    epilogue_instructions=350,
    staged_bytes=35.4,
    direct_bytes=9,
    split_k_elements=4.3,
    launch=3150,
    cluster_launch=140,
    tma_latency=1640,
    shortest_k_tile=99,
    peer_release=13,
    box=34,
    box_row=1.38,
    zero_filled_row=3.9,
    zero_filled_column=2.4,
    partial_line=0.93,
    partial_sector=195,
    gathered_line=4.8,
    epilogue_start=86,
    subtile=101,
    subtile_input=480,
    partial_input_line=1.5,
    split_k_barriers=1670,
    promotion_latency=95,
    promotion_k_tile=84,
    promotion_mma_tiles=25,
    promotion_column=1.18,
    scaled_column=0.23,
    cp_async_stall=38,
    dequantizing_issue=1.96,
    dequantizing_latency=2.98,
    dequantizing_stall=0.16,
    idle_wave=0.19,
    multicast_hindrance=0.35,
    pingpong_contention=0.24,
    epilogue_stalls=1,
    shared_power=0.32,
    l2_power=0.29,
    dram_power=0.3,
    epilogue_power=0.79,
)
"""These are fitted to the timings of 1,700 configurations on an H200 and an H100, in cycles of 1,755 MHz.

The rate of DRAM is the H200's. The rates of the SMs are those that they sustain at the power limit.
"""

AMPERE_COSTS = replace(
    HOPPER_COSTS,
    dram_bytes=1200,
    l2_bytes=3600,
    tma_bytes=48,
    shared_bytes=120,
    mma_elements=14.5,
    split_k_elements=8,
    launch=4200,
    shortest_k_tile=60,
    dequantizing_issue=1.3,
    tma_latency=900,
)
"""These follow from an A100's data sheet, in cycles of 1,410 MHz. They are not fitted to any timings."""
