"""A wheel and a git URL each install, and run the README's programs, on the oldest and newest torch and Python.

The environments take gigabytes, so they stay in build/installs, or in the folder that FUSION_TEST_INSTALLS names.
"""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

pytestmark = [pytest.mark.long, pytest.mark.xdist_group("installs")]

ROOT = Path(__file__).resolve().parents[2]
VERSIONS = {"oldest": ("3.10", "torch==2.10.*"), "newest": ("3.15", "torch")}
SMOKE_TEST = Path(__file__).with_name("smoke.py")

RUN_README = """
import sys, torch
torch.set_default_device("cuda" if torch.cuda.is_available() else "cpu")
model = eager = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.LayerNorm(16), torch.nn.GELU())
{programs}
import fusion
assert fusion.__file__.startswith(sys.prefix), fusion.__file__
torch.testing.assert_close(y, torch.nn.functional.rms_norm(inputs[0], (4096,), inputs[1], 1e-5))
kernels, sample = fusion.stats().compiled, torch.randn(4, 8)
torch.testing.assert_close(model(sample), eager(sample))
assert 0 < kernels < fusion.stats().compiled
"""


def run(*command, cwd, **variables):
    inherited = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=inherited | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def uv():
    return pytest.importorskip("uv").find_uv_bin()


@pytest.fixture(scope="module")
def wheel(uv, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(uv, "build", "--out-dir", folder, ROOT, cwd=folder)
    return next(folder.glob("*.whl"))


@pytest.fixture(scope="module", params=VERSIONS)
def python(request, uv):
    """The interpreter of an environment that has torch."""
    version, torch = VERSIONS[request.param]
    folder = Path(os.environ.get("FUSION_TEST_INSTALLS", ROOT / "build" / "installs")) / request.param
    if not folder.exists():
        made = subprocess.run([uv, "venv", "--seed", "--python", version, folder], capture_output=True, text=True)
        if made.returncode != 0:
            shutil.rmtree(folder, ignore_errors=True)
            pytest.skip(f"uv could neither find nor download Python {version}: {made.stderr}")
    run(uv, "pip", "install", "--python", folder, "--upgrade-package", "torch", torch, cwd=folder)
    return folder / "bin" / "python"


def install_wheel(uv, python, wheel):
    """Installs the wheel with its dependencies, none of which may change the version of torch."""

    def torch_version():
        return re.findall(r"^torch==.*", run(uv, "pip", "freeze", "--python", python, cwd=wheel.parent), re.MULTILINE)

    before = torch_version()
    run(
        uv,
        "pip",
        "install",
        "--python",
        python,
        "--reinstall-package",
        "fusion-jit",
        f"{wheel}[nvrtc]",
        cwd=wheel.parent,
    )
    assert torch_version() == before


def run_python(python, folder, *arguments):
    return run(
        python, "-W", "error:fusion:RuntimeWarning", *arguments, cwd=folder, FUSION_CACHE_DIR=str(folder / "cache")
    )


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_readme_runs_outside_the_checkout(uv, python, wheel, tmp_path, source):
    install_wheel(uv, python, wheel)
    if source == "git":
        run(python, "-m", "pip", "install", "--force-reinstall", "--no-deps", f"git+{ROOT.as_uri()}", cwd=tmp_path)
    programs = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    assert "1 kernel" in run_python(python, tmp_path, "-c", RUN_README.format(programs="\n".join(programs)))


def test_each_front_end_works_and_a_restart_reuses_its_work(uv, python, wheel, tmp_path):
    install_wheel(uv, python, wheel)
    script = shutil.copy(SMOKE_TEST, tmp_path)
    cold, warm = (json.loads(run_python(python, tmp_path, script).splitlines()[-1]) for _ in range(2))
    assert warm["compiled"] == 0 < cold["compiled"]
    assert warm["traced"] < cold["traced"]
