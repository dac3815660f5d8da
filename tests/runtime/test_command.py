import pytest
import torch

from fusion.__main__ import _main
from fusion.runtime import disk


@pytest.fixture
def command(capsys, folder):
    def run(*arguments):
        _main(arguments)
        return {line[:19].strip(): line[19:] for line in capsys.readouterr().out.splitlines()}

    return run


def test_the_environment(command, folder):
    rows = command()
    assert (rows["torch"], rows["Back end cpu"], rows["Cache folder"]) == (torch.__version__, "ready", str(folder))
    assert rows["Back end cuda"] == ("ready" if torch.cuda.is_available() else "needs: GPU")


@pytest.mark.cautious
@pytest.mark.skipif(torch.cuda.is_available(), reason="an installed GPU cannot imitate every generation")
def test_what_runs_where(command):
    ampere, ada, hopper = (command("--arch", each) for each in ("sm_80", "sm_89", "sm_90"))
    assert ada["Kernels for"] == "sm_89, on NVIDIA L40S, 142 SMs, 99 KB of shared memory a block"
    assert ampere["Dense matmuls"].startswith("cuBLAS") and hopper["Dense matmuls"].startswith("ours")
    assert ["converted" in each["FP8 matmuls"] for each in (ampere, ada, hopper)] == [True, False, False]


def test_what_is_missing_comes_with_its_remedy(command, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CXX", raising=False)
    rows = command()
    assert "Install g++" in rows["C++ compiler"]
    assert (rows["Back end emulator"], rows["Back end aten"]) == ("needs: C++ compiler", "ready")


def test_clearing_removes_kernels_and_nothing_else(command, folder):
    disk.write_binary("source", bytes(1 << 19))
    (folder / "notes.txt").touch()
    assert command("cache")["Cache holds"] == "1 file, 0.5 MB"
    rows = command("cache", "--clear")
    assert (rows["Removed"], rows["Cache holds"]) == ("1 file, 0.5 MB", "0 files, 0.0 MB")
    assert [path.name for path in folder.iterdir()] == ["notes.txt"]


def test_a_folder_that_cannot_be_listed_is_an_error(command, folder):
    folder.touch()
    with pytest.raises(SystemExit, match="Not a directory"):
        command("cache")
