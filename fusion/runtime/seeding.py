"""Gives a graph's hidden inputs their values from torch's default generators."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch

from fusion._forks import fork_safe_lock
from fusion.runtime.launcher import Launcher

_WORDS = 4
"""Torch's CUDA generator counts words, and each of our offsets stands for this many."""
_LIMIT = 2**62
"""Of a drawn seed or offset. It leaves room to add the number of a draw."""

_reserving = fork_safe_lock()


def placeholders(device: torch.device) -> tuple[int, int, torch.Tensor]:
    """Arguments to plan with. They leave the generator alone."""
    return 0, 0, _zero(device) if not _is_capturing(device) else torch.empty((), dtype=torch.int64, device=device)


def _is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def seeded(launcher: Launcher, draws: int, device: torch.device) -> Launcher:
    """A launcher that appends the hidden arguments. If it fails, the generator is as it was."""
    if device.type == "cpu":
        return functools.partial(_run_on_cpu, launcher, _zero(device))
    torch.cuda.init()  # type: ignore[no-untyped-call]
    return functools.partial(
        _run_on_cuda, launcher, draws * _WORDS, torch.cuda.default_generators[device.index], device
    )


def _run_on_cpu(launcher: Launcher, zero: torch.Tensor, arguments: Sequence[Any]) -> list[torch.Tensor]:
    """The CPU generator has no offset, so each run takes a new seed from it."""
    state = torch.get_rng_state()
    try:
        return launcher((*arguments, int(torch.randint(_LIMIT, (), device="cpu")), 0, zero))
    except Exception:
        torch.set_rng_state(state)
        raise


def _run_on_cuda(
    launcher: Launcher, words: int, generator: torch.Generator, device: torch.device, arguments: Sequence[Any]
) -> list[torch.Tensor]:
    if torch.cuda.is_current_stream_capturing():
        # Python cannot reserve offsets for each replay, but torch's own ops do. So one of them draws ours.
        return launcher((*arguments, 0, 0, torch.randint(_LIMIT, (), device=device)))
    with _reserving:
        seed, offset = generator.initial_seed(), generator.get_offset()
        generator.set_offset(offset + words)
    try:
        return launcher((*arguments, seed, offset // _WORDS, _zero(device)))
    except Exception:
        with _reserving:
            if generator.get_offset() == offset + words:  # Otherwise another thread has drawn since.
                generator.set_offset(offset)
        raise


@functools.cache
def _zero(device: torch.device) -> torch.Tensor:
    """Copied from the host, which waits for the copy: from then on any stream may read it."""
    return torch.zeros((), dtype=torch.int64, device="cpu").to(device)
