"""Real nvFuser as the fuzzer's reference. It has a process of its own, as some programs crash it."""

import importlib
import multiprocessing
import re
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor

import torch
from fuzzing import on_aten, replayed
from random_programs import RandomProgram
from support import Backend


class WithoutWrites(RandomProgram):
    """nvFuser writes into an input as raw bytes, and while other threads still read it."""

    def output(self, x):
        self.fd.add_output(x.handle)


class RealNvfuser:
    def __init__(self):
        self._pool = None

    def __call__(self, fd, inputs):
        """It fuses a few programs wrongly. Those it must compute again, with no two ops in one kernel."""
        results = self._execute(repr(fd), inputs)
        try:
            torch.testing.assert_close(results, on_aten(fd, inputs), equal_nan=True, rtol=1e-8, atol=1e-8)
        except AssertionError:
            apart = re.sub(r"(?m)^    (T\d+) = fd\.ops\..*$", r"\g<0>\n    \1 = fd.ops.segment_set(\1)", repr(fd))
            return self._execute(apart, inputs)
        return results

    def _execute(self, source, inputs):
        """A crash is a `RuntimeError`, like any other refusal."""
        self._pool = self._pool or ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        try:
            return self._pool.submit(_execute, source, inputs).result()
        except (BrokenExecutor, torch.AcceleratorError):
            self.close()
            raise

    def close(self):
        if self._pool is not None:
            self._pool.shutdown()
        self._pool = None


def _execute(source, inputs):
    fd = replayed(source, importlib.import_module("nvfuser_direct"))
    return [each.cpu() for each in fd.execute(Backend("cuda").move_all(inputs))]
