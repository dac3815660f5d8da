"""Runs the measurements in a child process.

An illegal access ruins a CUDA context, and a compiler inside C++ code cannot be interrupted. So the parent only
watches: it records a crash or an overrun against the contender that caused it, and goes on in a new child.
Children are forked, which saves importing torch again, so the parent must never touch CUDA.
"""

import multiprocessing
import os
import platform
import time
import traceback
from collections.abc import Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

from benchmarks import timing
from benchmarks.cases import HOST_CASE, Case
from benchmarks.contenders import Inductor
from benchmarks.isolation import FORK
from benchmarks.measure import LOADING, PREPARING, TIMING, Bench, Result, Settings

# Imports, warm-up compiles and references are no contender's first call, and get at least this long.
SET_UP_LIMIT_S = 180.0


class Worker:
    """The parent's handle on the measuring child, which it starts when it needs one."""

    def __init__(self, settings: Settings, cases: Sequence[Case], time_limit_s: float) -> None:
        self.settings = settings
        self.cases = [*cases, HOST_CASE]
        self.time_limit_s = time_limit_s
        self.process: multiprocessing.process.BaseProcess | None = None

    def machine(self) -> Result:
        return self._ask(None)

    def measure(self, case: Case, contender: str) -> Result:
        """Measures one contender. After a failure the result has an `error`, and the `activity` that it interrupted."""
        return self._ask((self.cases.index(case), contender))

    def race(self, case: Case) -> Result:
        """Times the contenders that have just been measured on the case again, in turns. Gives microseconds."""
        return self._ask((self.cases.index(case), None))

    def stop(self) -> int | None:
        """Ends the child, and returns its exit code."""
        process, self.process = self.process, None
        if process is None:
            return None
        process.kill()
        process.join()
        self.connection.close()
        return process.exitcode

    def _start(self) -> None:
        self.connection, theirs = FORK.Pipe()
        self.process = FORK.Process(target=_serve, args=(theirs, self.connection, self.settings, self.cases))
        self.process.start()
        theirs.close()

    def _ask(self, request: tuple[int, str | None] | None) -> Result:
        if self.process is None:
            self._start()
        activity = PREPARING
        try:
            self.connection.send(request)
            while self.connection.poll(limit := self._limit_s(activity)):
                message = self.connection.recv()
                if isinstance(message, str):
                    activity = message
                    continue
                result, healthy = message
                if not healthy:
                    self.stop()
                return {**result, "activity": activity} if "error" in result else result
        except (EOFError, ConnectionError):
            return {"error": f"the process died with exit code {self.stop()}", "activity": activity}
        self.stop()
        return {"error": f"stopped after {limit:g} s", "activity": activity}

    def _limit_s(self, activity: str) -> float:
        return max(SET_UP_LIMIT_S, self.time_limit_s) if activity in (LOADING, PREPARING) else self.time_limit_s


def _serve(connection: Connection, parents_end: Connection, settings: Settings, cases: Sequence[Case]) -> None:
    # With the parent's end closed here, a parent that is killed ends this loop too.
    parents_end.close()
    activities = [PREPARING]

    def announce(activity: str) -> None:
        activities.append(activity)
        connection.send(activity)

    bench = Bench(settings, announce)
    while True:
        request = connection.recv()
        announce(PREPARING)
        result: Result = {}
        healthy = True
        try:
            if request is None:
                result = _describe_machine(settings.device)
            elif request[1] is None:
                result = bench.race(cases[request[0]])
            else:
                bench.measure(cases[request[0]], request[1], result)
        except Exception as error:
            result["error"] = f"{type(error).__name__}: {error}"[:2000]
            result["traceback"] = traceback.format_exc()[-6000:]
            # A graph capture that fails leaves the stream and the random generator in capture mode.
            healthy = activities[-1] != TIMING and timing.device_answers(settings.device)
        connection.send((result, healthy))


def _describe_machine(device: str) -> dict[str, Any]:
    if device == "cuda" and not torch.cuda.is_available():
        raise RuntimeError("torch finds no CUDA GPU; `--device cpu --small` tries the benchmark without one")
    return {
        "device": torch.cuda.get_device_name() if device == "cuda" else f"{platform.machine()} CPU",
        "torch": str(torch.__version__),
        "ceiling_bytes_per_us": timing.ceiling_bytes_per_us(device),
    }


def precompile(cases: Sequence[Case], device: str, time_limit_s: float) -> list[str]:
    """Fills Inductor's disk cache from parallel processes, and returns the names of the cases that it missed."""
    # A case of many kernels gains more from Inductor's own pool of compilers, in the run itself.
    cases = [case for case in cases if not case.family.slow_to_compile]
    if not cases:
        return []
    deadline = time.monotonic() + time_limit_s
    with FORK.Pool(min(len(cases), len(os.sched_getaffinity(0)), 12)) as pool:
        jobs = [pool.apply_async(_compile, (case, device)) for case in cases]
        for job in jobs:
            job.wait(max(0.0, deadline - time.monotonic()))
        missed = [case.name for case, job in zip(cases, jobs) if not (job.ready() and job.get())]
    # The processes shared the GPU while they tuned their launches. Inductor must choose again, undisturbed.
    for choice in Path(os.environ["TORCHINDUCTOR_CACHE_DIR"]).rglob("*.best_config"):
        choice.unlink()
    return missed


def _compile(case: Case, device: str) -> bool:
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    try:
        inputs = case.inputs(device)
        Inductor().program(case.family, inputs).run(inputs)
        del inputs
        torch.cuda.empty_cache()
    except Exception:
        # Dynamo's exceptions do not all survive pickling. The run itself meets this one again, and records it.
        return False
    return True
