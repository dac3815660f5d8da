"""A wheel holds the whole package, and runs the examples away from the checkout."""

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


def python(*arguments, cwd, env=None):
    done = subprocess.run([sys.executable, *map(str, arguments)], cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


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
    search_path = os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")]))
    env = {**os.environ, "PYTHONPATH": search_path, "FUSION_CACHE_DIR": str(tmp_path / "cache")}

    output = python("-c", RUN_EXAMPLE, example, cwd=tmp_path, env=env)

    assert "KERNEL(" in output
    assert " FP64" in output
    imported = [Path(line.removeprefix("imported ")) for line in output.splitlines() if line.startswith("imported ")]
    assert site / "fusion" / "__init__.py" in imported
    assert all(path.is_relative_to(site) for path in imported)
