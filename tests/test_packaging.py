"""A wheel holds the whole package, runs the examples away from the checkout, and registers the back end."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]

RUN_EXAMPLE = """
import runpy, sys
runpy.run_path(sys.argv[1], run_name="__main__")
for name, module in list(sys.modules.items()):
    if name.partition(".")[0] == "fusion" and getattr(module, "__file__", None):
        print("imported", module.__file__)
"""


COMPILE = """
double = torch.compile(lambda x: x * 2, backend="fusion", options={"backend": "emulator", "strict": True})
assert double(torch.ones(3)).tolist() == [2, 2, 2]
"""
SHOW_STATS = "print(fusion.stats().compiled, fusion.stats().disk_hits)"
HIDE_ENTRY_POINT = """
import importlib.metadata as metadata
find = metadata.entry_points
metadata.entry_points = lambda **query: metadata.EntryPoints(each for each in find(**query) if each.name != "fusion")
"""
"""The checkout may itself be installed."""


def python(*arguments, cwd, env=None):
    done = subprocess.run([sys.executable, *map(str, arguments)], cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def environment(site, cache):
    search_path = os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")]))
    return {**os.environ, "PYTHONPATH": search_path, "FUSION_CACHE_DIR": str(cache)}


def package_files(root):
    files = (path for path in (root / "fusion").rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    return {path.relative_to(root) for path in files}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A folder with the wheel installed in it. The copy that the wheel was built from is gone."""
    work = tmp_path_factory.mktemp("packaging")
    source = work / "source"
    shutil.copytree(ROOT / "fusion", source / "fusion", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    python("-m", "build", "--wheel", "--no-isolation", "--outdir", work, source, cwd=work)
    shutil.rmtree(source)
    (wheel,) = work.glob("fusion_jit-*-py3-none-any.whl")
    python("-m", "pip", "install", "--no-deps", "--no-index", "--target", work / "site", wheel, cwd=work)
    return work / "site"


def test_the_wheel_holds_every_file_of_the_package(site):
    assert package_files(site) == package_files(ROOT)


def test_the_wheel_claims_one_import_name(site):
    assert [path.name for path in site.iterdir() if path.suffix != ".dist-info"] == ["fusion"]


@pytest.mark.parametrize("example", ["rms_norm.py", "manual_schedule.py"])
def test_an_example_runs_on_the_installed_copy(site, tmp_path, example):
    shutil.copy(ROOT / "examples" / example, tmp_path)

    output = python("-c", RUN_EXAMPLE, example, cwd=tmp_path, env=environment(site, tmp_path / "cache"))

    assert "void fusion_" in output
    assert " FP64" in output
    imported = [Path(line.removeprefix("imported ")) for line in output.splitlines() if line.startswith("imported ")]
    assert site / "fusion" / "__init__.py" in imported
    assert all(path.is_relative_to(site) for path in imported)


def test_the_name_works_before_and_after_the_import_and_a_restart_reuses_kernels(site, tmp_path):
    def run(*lines):
        program = "\n".join(["import sys, torch", *lines, SHOW_STATS])
        return python("-c", program, cwd=tmp_path, env=environment(site, tmp_path / "cache")).split()

    assert run(COMPILE, "import fusion") == ["1", "0"]
    assert run("import fusion", "assert 'torch._dynamo' not in sys.modules", COMPILE) == ["0", "1"]
    assert run("import torch._dynamo, fusion", COMPILE) == ["0", "1"]


@pytest.mark.parametrize("imports", ["import fusion", "torch.compiler.list_backends(); import fusion"])
def test_a_copy_that_is_not_installed_registers_on_import(tmp_path, imports):
    program = "\n".join([HIDE_ENTRY_POINT, "import torch", imports, COMPILE])
    python("-c", program, cwd=tmp_path, env=environment(ROOT, os.environ["FUSION_CACHE_DIR"]))
