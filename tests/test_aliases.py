"""`fusion.alias` makes other code's imports find fusion."""

import importlib
import importlib.util
import sys
from pathlib import Path
from types import ModuleType

import pytest
import torch

import fusion
from fusion.backends.nvfuser.program import load_nvfuser

NAMES = ("deep_gemm", "nvfuser_direct")


@pytest.fixture(autouse=True)
def _own_imports():
    def taken_out():
        return {key: sys.modules.pop(key) for key in [*sys.modules] if key.partition(".")[0] in (*NAMES, "nvfuser")}

    before = taken_out()
    yield
    taken_out()
    sys.modules.update(before)


@pytest.fixture
def installed(tmp_path, monkeypatch):
    """Packages of both names on the path, each with a submodule that fusion lacks."""
    for name in NAMES:
        (tmp_path / name).mkdir()
        for file in ("__init__.py", "theirs.py"):
            (tmp_path / name / file).touch()
    monkeypatch.syspath_prepend(tmp_path)


@pytest.mark.parametrize(
    ("name", "ours", "member"),
    [
        ("deep_gemm", fusion.gemm, "fp8_gemm_nt"),
        ("deep_gemm.utils", fusion.gemm.utils, "per_token_cast_to_fp8"),
        ("nvfuser_direct", fusion, "FusionDefinition"),
        ("nvfuser_direct.ops", fusion.ops, "add"),
        ("nvfuser_direct.multidevice", fusion.multidevice, "DeviceMesh"),
        ("nvfuser_direct.pytorch_utils", fusion.pytorch_utils, "torch_dtype_to_nvfuser_dtype"),
        ("nvfuser_direct.nvfuser_direct_version", fusion.nvfuser_direct_version, "__version__"),
    ],
)
def test_imports_find_fusion_before_an_installed_package(installed, name, ours, member):
    fusion.alias(name.partition(".")[0])
    assert importlib.util.find_spec(name).name == name
    assert getattr(importlib.import_module(name), member) is getattr(ours, member)
    assert sys.modules[name].__file__ == ours.__file__


def test_a_program_runs_under_the_alias():
    fusion.alias("nvfuser_direct")
    from nvfuser_direct import DataType, FusionDefinition

    with FusionDefinition() as fd:
        x = fd.define_tensor([-1], dtype=DataType.Float, is_cpu=False)
        fd.add_output(fd.ops.neg(x))
    assert fd.execute([torch.arange(3.0)], device="cpu")[0].tolist() == [0, -1, -2]


@pytest.mark.parametrize(
    "name", ["deep_gemm.theirs", "deep_gemm.dense", "deep_gemm.utils.casts", "nvfuser_direct.ir", "nvfuser_direct.gemm"]
)
def test_other_submodules_are_missing(installed, name):
    fusion.alias(name.partition(".")[0])
    assert importlib.util.find_spec(name) is None
    with pytest.raises(ModuleNotFoundError, match=name):
        importlib.import_module(name)


def test_an_alias_has_the_version_of_its_api():
    own = fusion.version()
    for name in NAMES:
        fusion.alias(name)
    import deep_gemm
    import nvfuser_direct

    assert deep_gemm.__version__ == "2.6.1"
    assert str(nvfuser_direct.version()) == str(nvfuser_direct.__version__) == "0.2.36"
    assert nvfuser_direct.version() > "0.2.8"
    assert fusion.version() is own


def test_the_alias_of_nvfuser_direct_answers_for_nvfuser_too():
    """Thunder takes this one function from the older package."""
    fusion.alias("nvfuser_direct")
    from nvfuser import compute_tensor_descriptor

    assert compute_tensor_descriptor is fusion.compute_tensor_descriptor


def test_a_second_call_changes_nothing_and_the_other_name_stays_free():
    fusion.alias("deep_gemm")
    first = sys.modules["deep_gemm"]
    fusion.alias("deep_gemm")
    assert sys.modules["deep_gemm"] is first
    assert "nvfuser_direct" not in sys.modules


@pytest.mark.parametrize("name", NAMES)
def test_it_refuses_once_the_real_package_is_imported(installed, name):
    real = importlib.import_module(name)
    with pytest.raises(RuntimeError, match=f"{name} is already imported"):
        fusion.alias(name)
    assert sys.modules[name] is real


def test_it_refuses_a_submodule_that_outlived_its_package():
    sys.modules["deep_gemm.utils"] = ModuleType("deep_gemm.utils")
    with pytest.raises(RuntimeError, match=r"deep_gemm\.utils is already imported"):
        fusion.alias("deep_gemm")


@pytest.mark.parametrize("name", ["nvfuser", "deep_gemm.utils", "", None, ["deep_gemm"]])
def test_it_refuses_an_unknown_name(name):
    with pytest.raises(ValueError, match="the choices are deep_gemm, nvfuser_direct"):
        fusion.alias(name)


def test_the_nvfuser_back_end_does_not_take_the_alias_for_nvfuser():
    fusion.alias("nvfuser_direct")
    with pytest.raises(RuntimeError, match=r"needs the real nvfuser_direct, but fusion\.alias"):
        load_nvfuser()


def test_installing_claims_neither_name():
    project = (Path(__file__).parents[1] / "pyproject.toml").read_text()
    assert '[tool.setuptools.packages.find]\ninclude = ["fusion", "fusion.*"]\n' in project
    specs = [importlib.util.find_spec(name) for name in NAMES]
    assert not [spec for spec in specs if spec and "fusion" in Path(spec.origin).parts[-3:]]
