"""After any of these faults, a call gives the right answer or a clear error, and the next call works."""

import errno
import multiprocessing
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from unittest import mock

import pytest
import torch
from runtime.programs import define_scale, no_new_kernels
from support import close

import fusion
from fusion import DataType
from fusion.backends.cpu.backend import CpuJit
from fusion.runtime import disk, kernels

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")

FORK = multiprocessing.get_context("fork")
PATIENCE_SECONDS = 120
MEGABYTE = 1 << 20


def scales_rightly(backend="cpu", rows=6):
    x = torch.randn(rows, 40)
    close(*define_scale(backend).execute([x, 2.0]), x * 2)


@contextmanager
def forked(function):
    child = FORK.Process(target=function)
    child.start()
    try:
        yield child
        child.join(PATIENCE_SECONDS)
    finally:
        child.kill()


def exit_code(function):
    with forked(function) as child:
        pass
    return child.exitcode


def test_a_full_disk_costs_a_warning_and_leaves_nothing(folder):
    def onto_a_full_disk(descriptor, mode):
        os.close(descriptor)
        return open("/dev/full", mode)

    with mock.patch.object(os, "fdopen", onto_a_full_disk), pytest.warns(RuntimeWarning, match="No space left"):
        scales_rightly()
    assert list(folder.iterdir()) == []
    kernels._compiled.clear()
    scales_rightly()
    assert len(disk.entries()) == 1


def test_a_read_only_cache_serves_what_it_has(folder, monkeypatch):
    disk.write_binary("old", b"binary")
    refuse = mock.Mock(side_effect=OSError(errno.EROFS, os.strerror(errno.EROFS)))  # No mode stops the superuser.
    monkeypatch.setattr(disk.tempfile, "mkstemp", refuse)
    monkeypatch.setattr(os, "utime", refuse)
    with pytest.warns(RuntimeWarning, match="Read-only file system"):
        scales_rightly()
    assert disk.read_binary("old") == b"binary"


def test_a_process_killed_as_it_writes_leaves_no_entry_and_its_remains_go(folder):
    def die():
        os.replace = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
        disk.write_binary("source", b"binary")

    assert exit_code(die) == -signal.SIGKILL
    (remains,) = folder.iterdir()
    assert disk.read_binary("source") is None
    os.utime(remains, (0, 0))
    disk.write_binary("source", b"binary")
    assert disk.read_binary("source") == b"binary" and not remains.exists()


def test_an_entry_that_others_could_write_or_that_is_no_file_is_a_miss(folder):
    disk.write_binary("source", b"binary")
    (entry,) = folder.iterdir()
    entry.chmod(0o666)
    assert disk.read_binary("source") is None
    entry.chmod(0o600)
    entry.symlink_to(entry.rename(folder / "elsewhere"))
    assert disk.read_binary("source") is None
    entry.unlink()
    os.mkfifo(entry)
    assert disk.read_binary("source") is None
    disk.write_binary("source", b"mended")
    assert disk.read_binary("source") == b"mended"


def test_the_folder_keeps_its_limit_and_what_was_used_last(folder, monkeypatch):
    monkeypatch.setenv("FUSION_CACHE_MB", "1")
    folder.mkdir()
    (folder / "notes.txt").write_bytes(bytes(2 * MEGABYTE))
    for number in range(30):
        disk.write_binary(f"source {number}", bytes(100_000))
        assert sum(entry.nbytes for entry in disk.entries()) <= MEGABYTE
        for entry in disk.entries():  # A clock may be too coarse to order them.
            os.utime(entry.path, (entry.last_used - 1,) * 2)
        assert disk.read_binary("source 0") is not None
    assert disk.read_binary("source 1") is None and disk.read_binary("source 29") is not None
    disk.write_binary("too large", bytes(2 * MEGABYTE))
    assert disk.read_binary("too large") is None and (folder / "notes.txt").exists()


def test_a_limit_that_is_no_number_is_named(folder, monkeypatch):
    monkeypatch.setenv("FUSION_CACHE_MB", "lots")
    with pytest.raises(RuntimeError, match="FUSION_CACHE_MB must be a whole number of megabytes, but is 'lots'"):
        disk.write_binary("source", b"binary")


def test_eight_processes_compile_one_kernel(folder):
    start = FORK.Barrier(8)
    with ExitStack() as stack:
        children = [stack.enter_context(forked(lambda: (start.wait(), scales_rightly()))) for _ in range(8)]
    assert [child.exitcode for child in children] == [0] * 8
    assert len(list(folder.iterdir())) == 1
    before = fusion.stats()
    scales_rightly()
    assert fusion.stats().compiled == before.compiled


def test_eight_threads_compile_one_kernel(folder):
    start = threading.Barrier(8, timeout=PATIENCE_SECONDS)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda _: (start.wait(), scales_rightly()), range(8)))
    assert len(list(folder.iterdir())) == 1
    with no_new_kernels():
        scales_rightly()


def test_a_child_runs_threaded_kernels_after_its_parent_has():
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        scales_rightly(rows=20_000)
        assert exit_code(lambda: scales_rightly(rows=20_000)) == 0
        scales_rightly(rows=20_000)
    finally:
        torch.set_num_threads(threads)


def test_a_fork_while_another_thread_compiles(folder, monkeypatch):
    fd, x = define_scale("cpu"), torch.randn(6, 40)
    is_compiling, compile_kernel = threading.Event(), CpuJit.compile
    monkeypatch.setattr(CpuJit, "compile", lambda *given: is_compiling.set() or compile_kernel(*given))
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(fd.execute, [x, 2.0])
        assert is_compiling.wait(PATIENCE_SECONDS)
        assert exit_code(lambda: close(*fd.execute([x[:5], 3.0]), x[:5] * 3)) == 0
        close(*first.result(PATIENCE_SECONDS), x * 2)


@pytest.mark.parametrize("fault", [MemoryError, KeyboardInterrupt])
def test_a_compilation_that_is_cut_short_is_not_remembered(folder, fault):
    fd, x = define_scale("cpu"), torch.randn(6, 40)
    with mock.patch.object(CpuJit, "compile", side_effect=fault), pytest.raises(fault):
        fd.execute([x, 2.0])
    close(*fd.execute([x, 2.0]), x * 2)


def test_a_missing_temporary_folder_is_named(folder):
    with mock.patch("tempfile.tempdir", str(folder / "gone")), pytest.raises(RuntimeError, match="TMPDIR"):
        scales_rightly()
    scales_rightly()


@pytest.mark.parametrize("backend", ["cpu", "emulator", "cuda"], indirect=True)
def test_a_result_that_no_memory_holds(backend):
    with backend.define() as fd:
        fd.add_output(fd.ops.iota(fd.define_scalar(DataType.Int)))
    with pytest.raises(
        RuntimeError, match="allocate" if backend.name == "cpu" else "too large: .* blocks along grid_x"
    ):
        fd.execute([1 << 56], device=backend.device)
    if backend.name == "cuda":
        with pytest.raises(RuntimeError, match="out of memory"):
            fd.execute([1 << 37], device=backend.device)
    assert fd.execute([3], device=backend.device)[0].tolist() == [0, 1, 2]


@pytest.mark.parametrize("position", [-1, 8, 1 << 40])
@pytest.mark.parametrize("backend", ["aten", "cpu", "emulator"], indirect=True)
def test_an_index_out_of_range_raises_and_touches_no_other_memory(backend, position):
    def define(program):
        with backend.define() as fd:
            program(fd, fd.define_tensor([8], True), fd.define_tensor([2], True, DataType.Int))
        return fd

    reads = define(lambda fd, x, at: fd.add_output(fd.ops.gather(x, at, 0)))
    writes = define(lambda fd, x, at: fd.add_output(fd.ops.scatter(x, at, fd.define_scalar(1.0), 0), x))
    memory = torch.zeros(24)
    for fd in (reads, writes):
        with pytest.raises(RuntimeError, match=f"index {position} is out of"):
            fd.execute([memory[8:16], torch.tensor([3, position])])
        fd.execute([memory[8:16], torch.tensor([3, 7])])
    assert memory.nonzero().flatten().tolist() == [11, 15]


def test_a_users_names_stay_out_of_generated_code():
    name = "*/ #error */\n\"'); raise SystemExit # {0}"

    class Scale(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weights = torch.nn.ParameterDict({"error_weight": torch.nn.Parameter(torch.randn(8))})

        def forward(self, given):
            return {name: given[name] * self.weights["error_weight"]}

    model, x = Scale(), torch.randn(8)
    with torch.no_grad():
        close(torch.compile(model, backend="fusion", options={"strict": True})({name: x})[name], model({name: x})[name])
        (kernel,) = fusion.explain(model, {name: x}, backend="cuda").kernels
    assert "error" not in kernel.source
