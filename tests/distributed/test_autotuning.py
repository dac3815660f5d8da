"""Ranks whose races end differently still run the same kernels."""

import os
import tempfile
from unittest import mock

import torch
import torch.distributed as dist
from tuning import challengers_win, defaults_win, scripted

from fusion import FusionDefinition
from fusion.runtime.autotuning import verdicts


def tuned_sources():
    """Rank 1 races first. Each rank has a disk cache and a host of its own, as it would on another machine."""
    with FusionDefinition("cpu", autotune=True) as fd:
        fd.add_output(fd.ops.sum(fd.define_tensor([64, 1024], contiguity=True), [1]))
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, FUSION_CACHE_DIR=folder),
        mock.patch.object(verdicts, "environment", lambda: f"{8 + dist.get_rank()} cores"),
    ):
        for rank, samples in ((1, challengers_win), (0, defaults_win)):
            if rank == dist.get_rank():
                with scripted(samples):
                    report = fd.explain([torch.ones(64, 1024)])
            dist.barrier()
    return report.tuning, [each.source for each in report.kernels]


def test_the_first_verdict_holds_for_every_rank(two):
    first, second = two.run(tuned_sources)
    assert first == second and "the winner takes" in first[0][0]
