"""Real processes in one process group, which run test cases one after another."""

import datetime
import multiprocessing.connection
import tempfile
import traceback

import torch
import torch.distributed as dist

PATIENCE = 240
"""Seconds after which a case counts as hanging."""


class Ranks:
    def __init__(self, size, *, backend="gloo", timeout=120):
        # The server imports torch once for all groups. It has no threads and no CUDA context, so forking it is safe.
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["fusion", "pytest", "torch._dynamo", "torch.distributed.tensor"])
        self.size, self._folder = size, tempfile.TemporaryDirectory(prefix="fusion-ranks-")
        self._pipes, self._processes = [], []
        for rank in range(size):
            ours, theirs = context.Pipe()
            arguments = theirs, rank, size, backend, f"{self._folder.name}/store", timeout
            self._processes.append(context.Process(target=_serve, args=arguments, daemon=True))
            self._processes[-1].start()
            self._pipes.append(ours)
            theirs.close()

    @property
    def is_open(self):
        return bool(self._pipes)

    def run(self, case, *arguments):
        """What `case` returns on each rank, or None where the process ended. A failure closes the group."""
        for pipe in self._pipes:
            pipe.send((case, arguments))
        results, waiting = [None] * self.size, list(self._pipes)
        while waiting:
            if not (ready := multiprocessing.connection.wait(waiting, PATIENCE)):
                self._fail(f"ranks {[*map(self._pipes.index, waiting)]} hang")
            for pipe in ready:
                waiting.remove(pipe)
                rank = self._pipes.index(pipe)
                try:
                    results[rank], failure = pipe.recv()
                except EOFError:
                    self._processes[rank].join()
                    failure = (code := self._processes[rank].exitcode) and f"the process ended with status {code}"
                if failure:
                    self._fail(f"on rank {rank}: {failure}")
        return results

    def close(self):
        for process in self._processes:
            process.kill()
            process.join()
        self._pipes = []
        self._folder.cleanup()

    def _fail(self, message):
        self.close()
        raise AssertionError(message)


def _serve(pipe, rank, size, backend, path, timeout):
    torch.set_num_threads(1)
    torch.use_deterministic_algorithms(True, warn_only=True)
    torch.utils.deterministic.fill_uninitialized_memory = True
    dist.init_process_group(backend, f"file://{path}", datetime.timedelta(seconds=timeout), size, rank)
    while True:
        try:
            case, arguments = pipe.recv()
            torch.manual_seed(0)
            pipe.send((case(*arguments), None))
        except EOFError:
            return
        except BaseException:
            pipe.send((None, traceback.format_exc()))
