import re
from xml.etree import ElementTree

import pytest
import torch
from runtime.programs import (
    define_layers,
    define_scale,
    define_update,
    matrix,
    no_new_kernels,
    on_kernel_backends,
)
from support import close

import fusion
from examples.rms_norm import define_rms_norm
from fusion import DataType, FusionDefinition
from fusion.backends.cuda.archs import DEFAULT, described_gpu
from fusion.lowering import GPU_PASSES, SM80_PASSES


@on_kernel_backends
def test_explain_compiles_all_and_runs_nothing(backend):
    fd, (x, y) = define_update(backend.name), backend.move_all([torch.zeros(3, 56), torch.ones(3, 56)])
    version = x._version
    (kernel,) = fd.explain([x, y]).kernels
    assert not x.any() and x._version == version
    assert kernel.bytes_moved == 3 * x.nbytes
    with no_new_kernels():
        fd.execute([x, y])
    close(x, y)


@on_kernel_backends
def test_the_report_of_one_kernel(backend):
    x, weight = backend.move_all([torch.randn(64, 512).bfloat16(), torch.randn(512).bfloat16()])
    report = define_rms_norm(backend.name).explain([x, weight])
    (kernel,) = report.kernels
    assert (report.backend, report.fallbacks, report.collectives, report.cuts) == (backend.name, (), (), ())
    assert (kernel.scheduler, kernel.bytes_moved) == ("inner", 2 * x.nbytes + weight.nbytes)
    assert kernel.source.startswith("// ") and f"void {kernel.name}(" in kernel.source
    text = str(report)
    assert text.splitlines()[0].endswith(": 1 kernel, 0 fallbacks")
    for part in ("rsqrt", "allocate bfloat16[64, 512]", f"launch {kernel.name}", f"{kernel.bytes_moved:,} bytes"):
        assert part in text


@on_kernel_backends
def test_matrix_products_are_listed_as_fallbacks(backend):
    report = define_layers(backend.name, 2).explain(backend.move_all([torch.randn(8, 8), torch.randn(8, 8)]))
    assert [kernel.scheduler for kernel in report.kernels] == ["pointwise"] * 2
    assert [(each.op, "ATen" in each.reason) for each in report.fallbacks] == [("matmul", True)] * 2
    assert "2 kernels, 2 fallbacks" in str(report) and "Fallbacks\n  matmul: " in str(report)


def test_a_cut_names_a_value_of_the_graph_and_a_reason():
    with FusionDefinition(backend="cuda") as fd:
        x = matrix(fd)
        fd.add_output(fd.ops.sum(fd.ops.sub(x, fd.ops.max(x, [0], keepdim=True)), [1]))
    report = fd.explain([torch.empty(64, 128)])
    (cut,) = report.cuts
    name, reason = re.fullmatch(r"(t\d+): .* is stored, as (.+)", cut).groups()
    assert re.search(rf"^\s*{name}\b.*max", report.graph, re.MULTILINE), str(report)
    assert len(report.kernels) == 2 and reason in str(report)


def test_a_gpu_is_described_for_cpu_tensors_and_runs_nothing():
    fd, inputs = define_scale("cuda"), [torch.ones(6, 40), 2.0]
    assert fd.explain(inputs).device == f"a described {described_gpu(DEFAULT.arch).name}"
    with pytest.raises(RuntimeError, match="needs cuda tensors"):
        fd.execute(inputs)


def test_on_aten_every_op_is_a_fallback():
    report = define_layers("aten", 1).explain([torch.ones(2, 2)] * 2)
    assert (report.kernels, [each.op for each in report.fallbacks]) == ((), ["matmul", "tanh"])


def test_the_ir_after_each_pass():
    report = define_rms_norm("cuda").explain([torch.empty(64, 500).bfloat16(), torch.empty(500).bfloat16()])
    graphs, (kernel,) = report.passes(), report.kernels
    assert list(graphs)[:2] == ["specialize", "simplify"] and graphs["place_outputs"] == report.graph
    passes = kernel.passes()
    expected = GPU_PASSES if described_gpu(DEFAULT.arch).has_dependent_launch else SM80_PASSES
    assert list(passes) == ["build_loops", *(each.__name__ for each in expected)]
    assert "if " not in passes["index_accesses"] and "if " in passes["add_predicates"]
    assert "block_reduce(" in passes["insert_barriers"] and "block_reduce(" not in passes["lower_block_reductions"]
    assert "move(" not in passes["unswitch"] and "move(" in passes["vectorize"]


def test_the_passes_of_a_matmul():
    with FusionDefinition(backend="emulator", matmul="fusion", arch="sm_90") as fd:
        x = fd.define_tensor([64, 64], contiguity=True, dtype=DataType.BFloat16)
        fd.add_output(fd.ops.matmul(x, x))
    passes = fd.explain([torch.empty(64, 64).bfloat16()]).kernels[0].passes()
    assert "mma(atom=wgmma_ss" in passes["build_gemm"] and "mma(" not in passes["select_instructions"]


def boxes(report, kind):
    """The first line of each box of the drawing, and its colour."""
    groups = ElementTree.fromstring(report.svg()).iterfind(f".//{{*}}g[@class='{kind}']")
    return [(each.find("{*}text").text, each.find("{*}rect").get("fill")) for each in groups]


def test_the_drawing_gives_each_segment_a_colour():
    report = define_layers("cpu", 2).explain([torch.ones(8, 8)] * 2)
    legend, values = dict(boxes(report, "legend")), dict(boxes(report, "value"))
    assert list(values)[2:] == ["t2 matmul", "t3 tanh", "t4 matmul", "t5 tanh"]
    assert list(values.values()) == ["white", "white", *legend.values()] and len(set(legend.values())) == 3
    assert report._repr_svg_() == report.svg()


def test_a_compiled_function_is_drawn_and_aten_is_not():
    report = fusion.explain(lambda x: x.tanh(), torch.ones(8, 8))
    assert [name for name, _ in boxes(report, "value")] == ["t0 input", "t1 tanh"] and "simplify" in report.passes()
    report = define_layers("aten", 1).explain([torch.ones(2, 2)] * 2)
    with pytest.raises(RuntimeError, match="the aten back end made no segments"):
        report.svg()
    assert report._repr_svg_() is None


def test_a_kernel_reports_the_operations_of_its_tensor_cores():
    def attend(x, weight):
        q = (x @ weight).view(2, 96, 4, 64).transpose(1, 2)
        return torch.nn.functional.scaled_dot_product_attention(q, q, q).sum()

    x, weight = torch.randn(192, 128, dtype=torch.bfloat16), torch.randn(128, 256, dtype=torch.bfloat16)
    report = fusion.explain(attend, x, weight, backend="cuda", matmul="fusion")
    flops = [kernel.flops for kernel in report.kernels]
    assert flops[:2] == [2 * 192 * 128 * 256, 2 * (2 * 4 * 96 * 96) * (64 + 64)] and not any(flops[2:])
