"""Decides the races of measured tuning by a script, so that no test depends on a clock."""

import contextlib
import itertools
from unittest import mock

import torch

from fusion.runtime.autotuning import racing, verdicts
from fusion.runtime.autotuning.contests import DEFAULT
from fusion.runtime.caches import Bounded


def challengers_win(name):
    return [10.0 if name in (DEFAULT, verdicts.LIBRARY) else 5.0]


def defaults_win(name):
    return [5.0 if name == DEFAULT else 10.0]


@contextlib.contextmanager
def scripted(samples):
    """Each contender runs once on scratch memory, and then has `samples(name)` in a cycle as its microseconds.

    No verdict is in memory at first, and determinism is off. The block gets the name of each contender that ran.
    """
    names = []

    def timer(name, calls, device):
        calls[0]()
        names.append(name)
        return itertools.cycle(samples(name)).__next__

    with (
        mock.patch.object(racing, "timer", timer),
        mock.patch.object(racing, "MOST_CALLS", 1),
        mock.patch.object(verdicts, "_known", Bounded(64)),
        determinism(False),
    ):
        yield names


@contextlib.contextmanager
def determinism(is_on):
    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(is_on, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(before, warn_only=True)
