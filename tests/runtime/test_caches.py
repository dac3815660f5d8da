import os

import pytest
import torch
from runtime.programs import define_scale, no_new_kernels, on_kernel_backends
from support import close

import fusion
from fusion.runtime import kernels
from fusion.runtime.caches import Bounded
from fusion.runtime.disk import cache_folder, read_binary, write_binary

DAMAGE = {
    "empty": lambda entry: b"",
    "cut in the header": lambda entry: entry[:20],
    "cut in the binary": lambda entry: entry[:-1],
    "one bit flipped": lambda entry: entry[:-1] + bytes([entry[-1] ^ 1]),
    "extended": lambda entry: entry + b"\0",
    "another format": lambda entry: entry.replace(b"kernel 1", b"kernel 2", 1),
}


def test_an_entry_is_one_private_file(folder):
    assert read_binary("source") is None
    write_binary("source", b"binary")
    assert (read_binary("source"), read_binary("other source")) == (b"binary", None)
    (entry,) = folder.iterdir()
    assert (folder.stat().st_mode & 0o77, entry.stat().st_mode & 0o77) == (0, 0)


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_entry_is_a_miss(folder, damage):
    write_binary("source", b"binary")
    (entry,) = folder.iterdir()
    entry.write_bytes(DAMAGE[damage](entry.read_bytes()))
    assert read_binary("source") is None


def test_the_entry_of_another_source_is_a_miss(folder):
    write_binary("first", b"one")
    write_binary("second", b"two")
    a, b = folder.iterdir()
    contents = a.read_bytes(), b.read_bytes()
    b.write_bytes(contents[0])
    a.write_bytes(contents[1])
    assert (read_binary("first"), read_binary("second")) == (None, None)


def test_the_entry_of_another_user_is_a_miss(folder, monkeypatch):
    write_binary("source", b"binary")
    other_user = os.geteuid() + 1
    monkeypatch.setattr(os, "geteuid", lambda: other_user)
    assert read_binary("source") is None


@on_kernel_backends
def test_a_damaged_kernel_is_compiled_again_and_mended(backend, folder):
    x = backend.move(torch.randn(6, 40))
    define_scale(backend.name).explain([x, 2.0])
    (entry,) = folder.iterdir()
    entry.write_bytes(entry.read_bytes()[:-100])
    for compiled, disk_hits in ((1, 0), (0, 1)):
        kernels._compiled.clear()
        before = fusion.stats()
        close(*define_scale(backend.name).execute([x, 2.0]), x * 2)
        after = fusion.stats()
        assert (after.compiled - before.compiled, after.disk_hits - before.disk_hits) == (compiled, disk_hits)


@on_kernel_backends
def test_a_folder_that_cannot_be_written_costs_only_a_warning(backend, folder):
    folder.write_text("A file stands where the folder should be, which stops even the superuser.")
    x = backend.move(torch.randn(6, 40))
    with pytest.warns(RuntimeWarning, match="FUSION_CACHE_DIR"):
        close(*define_scale(backend.name).execute([x, 2.0]), x * 2)


def test_the_default_folder_follows_xdg(monkeypatch, tmp_path):
    monkeypatch.delenv("FUSION_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert cache_folder() == tmp_path / "fusion"


def test_a_full_table_drops_its_oldest_entry():
    table = Bounded(2)
    for key in "abcc":
        assert table.put(key, key.upper()) == key.upper()
    assert table == {"b": "B", "c": "C"}


@on_kernel_backends
def test_launchers_are_bounded_and_a_dropped_one_comes_back(backend):
    fd, x = define_scale(backend.name), backend.move(torch.randn(16, 40))
    fd.execute([x, 2.0])
    launchers = fd.fec._executor._launchers
    launchers.capacity = 3
    with no_new_kernels():
        for rows in (15, 14, 13, 12, 16):
            close(*fd.execute([x[:rows], 2.0]), x[:rows] * 2)
    assert len(launchers) == 3
