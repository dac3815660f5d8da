"""Passes the seed and offset of torch's default generator to a graph's random draws, as hidden inputs."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch

from fusion._forks import fork_safe_lock
from fusion.runtime.launcher import Launcher, plain_aten

_WORDS = 4
"""Torch's CUDA generator counts its offset in 32-bit words. One of our offsets is a Philox counter, or four words."""
_LIMIT = 2**62
"""The exclusive upper bound of a seed that is drawn from the CPU generator."""

_reserving = fork_safe_lock()


def placeholders(device: torch.device) -> tuple[Any, ...]:
    """Stand-ins for the hidden inputs, for planning. They do not advance the generator."""
    part = torch.empty((), dtype=torch.int64, device=device) if device.type == "cuda" and is_capturing() else _zero()
    return 0, 0, part, part


def is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()  # type: ignore[no-untyped-call]


def seeded(launcher: Launcher, draws: int, device: torch.device) -> Launcher:
    """Wraps a launcher to append the hidden inputs. A call that fails leaves the generator as it was."""
    if device.type == "cpu":
        return functools.partial(_run_with_cpu_generator, launcher)
    torch.cuda.init()  # type: ignore[no-untyped-call]
    return functools.partial(
        _run_with_cuda_generator, launcher, draws * _WORDS, torch.cuda.default_generators[device.index], device
    )


def _run_with_cpu_generator(launcher: Launcher, arguments: Sequence[Any]) -> list[torch.Tensor]:
    """The CPU generator has no offset, so each run takes a new seed from it."""
    state = torch.get_rng_state()
    try:
        return launcher((*arguments, int(torch.randint(_LIMIT, (), device="cpu")), 0, _zero(), _zero()))
    except Exception:
        torch.set_rng_state(state)
        raise


def _run_with_cuda_generator(
    launcher: Launcher, words: int, generator: torch.Generator, device: torch.device, arguments: Sequence[Any]
) -> list[torch.Tensor]:
    if is_capturing():
        return launcher((*arguments, 0, 0, *_state_at_replay(words, device)))
    with _reserving:
        seed, offset = generator.initial_seed(), generator.get_offset()
        generator.set_offset(offset + words)
    try:
        return launcher((*arguments, seed, offset // _WORDS, _zero(), _zero()))
    except Exception:
        with _reserving:
            if generator.get_offset() == offset + words:  # Otherwise another thread has drawn since.
                generator.set_offset(offset)
        raise


def _state_at_replay(words: int, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    """The offset and the seed that the generator will have at each replay of the CUDA graph that is being captured.

    Only torch's own ops can reserve words for a replay. Attention with dropout reserves one for each query and key,
    and returns the state that it found for the sake of its backward pass.
    """
    query, keys = (torch.empty(1, 1, length, 8, dtype=torch.bfloat16, device=device) for length in (1, words))
    attend = torch.ops.aten._scaled_dot_product_efficient_attention
    with plain_aten(device):
        *_, seed, offset = attend(query, keys, keys, None, False, 0.5)
    return offset, seed


@functools.cache
def _zero() -> torch.Tensor:
    return torch.zeros((), dtype=torch.int64, device="cpu")
