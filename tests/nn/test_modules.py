"""How operations behave as modules, and what they refuse."""

import copy
import itertools

import pytest
import torch
from layers import RECIPES, expect_near, expect_same, expert_mlp, reference, trained, under
from torch.utils.checkpoint import checkpoint

from fusion import gemm, nn

BF16 = torch.bfloat16


def test_a_sequential_is_like_a_list():
    a, b, c, d = nn.GELU(), nn.SwiGLU(), torch.nn.ReLU(), nn.Bias(3)
    model = nn.Sequential(a, b)
    assert list(model.insert(1, c) + [d]) == [a, c, b, d] and len(model) == 3  # noqa: RUF005
    assert [name for name, _ in model.named_children()] == ["0", "2", "1"]
    model[0] = d
    assert model.pop(-2) is c and list(model[::-1]) == [b, d]
    del model[:]
    assert model(x := torch.ones(1)) is x
    assert list(nn.Sequential({"first": d}).state_dict()) == ["first.bias", "first._extra_state"]


def test_other_modules_and_hooks_end_a_run_and_extras_keep_their_order(anywhere):
    first, second = nn.Linear(8, 16, device=anywhere), nn.ScaledSwiGLU()
    model = nn.Sequential(first, nn.MakeExtraOutput(), second, torch.nn.Tanh(), nn.AddExtraInput())
    x, probs, seen = torch.randn(5, 8, device=anywhere), torch.rand(5, device=anywhere), []
    second.register_forward_hook(lambda op, inputs, output: seen.append(output))
    y, extra = model(x, probs, x * 2)
    expect_same(extra, first(x))
    expect_near([y, seen[0]], [seen[0].tanh() + x * 2, second(extra, probs)], 1e-6)


def test_parameters_start_as_documented():
    tracker = nn.CudaRNGStatesTracker()
    tracker.add("model-parallel-rng", 5)
    states = tracker.get_states()
    op = nn.Linear(400, 50, rng_state_tracker_function=lambda: tracker)
    assert 0.049 < op.weight.abs().max() <= 0.05 and not op.bias.any()
    tracker.set_states(states)
    expect_same(nn.GroupedLinear(1, 400, 50, rng_state_tracker_function=lambda: tracker).weight0, op.weight)
    op.weight = replaced = torch.nn.Parameter(op.weight * 2)
    assert op.basic_ops[0].weight is replaced and nn.Linear(2, 2, bias=False).bias is None
    assert nn.RMSNorm(4).weight.all() and not nn.LayerNorm(4, zero_centered_gamma=True).weight.any()


def test_grouped_parameters_stay_packed_and_any_others_are_stacked(anywhere):
    op, inputs = nn.GroupedLinear(3, 16, 16, device="cpu"), [torch.randn(6, 16), torch.tensor([1, 2, 3])]
    inputs = [x.to(anywhere) for x in inputs]
    op = copy.deepcopy(op).to(anywhere).half().float()
    assert not nn.explain(op, *inputs).windows[0].stacked
    op.weight1 = torch.nn.Parameter(op.weight1 * 3)
    assert nn.explain(op, *inputs).windows[0].stacked == ("weight of GroupedLinear",)
    expect_near(trained(op, inputs, inputs[0]), reference(op, inputs, inputs[0]), 1e-5)


@pytest.mark.parametrize("delays", [False, True])
@pytest.mark.parametrize("target", [None, "adds", "overwrites", "marks"])
@pytest.mark.parametrize("single", [False, True])
def test_where_and_when_weight_gradients_arrive(anywhere, delays, target, single):
    options = {
        "accumulate_into_main_grad": bool(target),
        "delay_wgrad_compute": delays,
        "single_grouped_weight": single,
    }
    op = nn.GroupedLinear(2, 32, 16, device=anywhere, dtype=BF16, **options)
    weights = [each for name, each in op.named_parameters() if "weight" in name]
    for weight in weights:
        weight.main_grad, weight.overwrite_main_grad = (
            torch.ones_like(weight, dtype=torch.float32),
            target == "overwrites",
        )
        if target == "marks":
            weight.grad_added_to_main_grad = False
    inputs = [torch.randn(9, 32, device=anywhere, dtype=BF16), torch.tensor([4, 5], device=anywhere)]
    dy = torch.randn(9, 16, device=anywhere, dtype=BF16)
    with under(RECIPES["block"]):
        y = op(*inputs)
    y.backward(dy)
    assert op.bias0.grad.any()
    if delays:
        assert all((x.main_grad == 1).all() and (x.grad is None or not x.grad.any()) for x in weights)
    for _ in range(2):
        op.backward_dw()
    expected = reference(op, inputs, dy, RECIPES["block"])[2:][: len(weights)]
    found = [x.main_grad - int(target != "overwrites") if target else x.grad for x in weights]
    expect_near(found, expected, 1e-3 if target else 5e-3)
    if target:
        assert all(
            x.grad_added_to_main_grad and not x.grad.any() if target == "marks" else x.grad is None for x in weights
        )


@pytest.mark.parametrize("single", [False, True])
def test_delayed_weight_gradients_add_up_as_others_do(anywhere, single):
    def gradients(delays):
        torch.manual_seed(0)
        op = nn.GroupedLinear(2, 16, 16, device=anywhere, delay_wgrad_compute=delays, single_grouped_weight=single)
        for sizes in ([3, 5], [8, 0], [1, 7]):
            op(torch.randn(8, 16, device=anywhere), torch.tensor(sizes, device=anywhere)).square().sum().backward()
        for _ in range(3):
            op.backward_dw()
        return [each.grad for each in op.parameters()]

    expect_near(gradients(True), gradients(False), 1e-6)


@pytest.mark.parametrize("name", ["plain", "delayed", "block"])
@pytest.mark.parametrize("changed", range(3), ids=["input", "splits", "gradient"])
def test_a_delayed_weight_gradient_is_right_or_refused_after_an_operand_changed(anywhere, name, changed):
    op = nn.GroupedLinear(2, 16, 16, device=anywhere, delay_wgrad_compute=True)
    x, dy = torch.randn(2, 8, 16, device=anywhere).unbind()
    operands = x.clone(), torch.tensor([3, 5], device=anywhere), dy.clone()
    expected = reference(op, operands[:2], dy, RECIPES[name])[2]
    with under(RECIPES[name]):
        y = op(*operands[:2])
    y.backward(operands[2])
    operands[changed].copy_(operands[changed].flip(0))
    if name == "plain" or changed == 1:  # A recipe keeps quantised copies of the matrices.
        with pytest.raises(RuntimeError, match="modified by an inplace operation; call backward_dw before that"):
            op.backward_dw()
    op.backward_dw()
    if name == "plain" or changed == 1:
        assert op.weight0.grad is None
    else:
        expect_near([op.weight0.grad], [expected], 2e-3)


def test_hooks_run_after_each_delayed_weight_gradient(anywhere):
    op, seen = nn.GroupedLinear(2, 8, 8, device=anywhere, delay_wgrad_compute=True), []
    op.register_wgrad_accumulation_and_reduce_hooks(lambda: seen.append(op.weight1.grad.sum().item()))
    op(X.to(anywhere), SPLITS).sum().backward()
    assert op.need_backward_dw() and not seen
    for _ in range(2):
        op.backward_dw()
    assert seen == [3 * 8 * 8]


def test_a_dense_layer_adds_into_main_grad_in_fp32(anywhere):
    op = nn.Linear(16, 16, device=anywhere, dtype=BF16, accumulate_into_main_grad=True)
    x = torch.randn(64, 16, device=anywhere, dtype=BF16)
    with pytest.raises(RuntimeError, match=r"each weight needs a main_grad tensor of its own shape, \[16, 16\]"):
        op(x)
    op.weight.main_grad = torch.ones(16, 16, device=anywhere)
    op(x).backward(x)
    expect_near([op.weight.main_grad], [1 + x.double().T @ x.double()], 1e-6)


def test_autograd_sees_changed_weights_frozen_ones_and_checkpoints(anywhere):
    mlp, x = expert_mlp(2, 16, 16, device=anywhere), torch.randn(5, 16, device=anywhere)
    inputs = [x, splits := torch.tensor([2, 3], device=anywhere), x[:, 0], splits]
    expected = trained(mlp, inputs, x)
    expect_same(trained(mlp, inputs, x, call=lambda *given: checkpoint(mlp, *given, use_reentrant=False)), expected)
    mlp[0].requires_grad_(False)
    mlp(*inputs).backward(x)
    expect_same([each.grad for each in mlp[2].parameters()], expected[-4:])
    y = mlp(x.clone().requires_grad_(), *inputs[1:])
    with torch.no_grad():
        mlp[2].weight1.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.backward(x)


def _grouped(**options):
    return nn.GroupedLinear(2, 8, 8, device="cpu", **options)


def _mixed():
    op = _grouped()
    op.weight1.requires_grad_(False)
    return op


X, SPLITS = torch.ones(4, 8), torch.tensor([1, 3])


@pytest.mark.parametrize(
    ("act", "message"),
    [
        (lambda: nn.Linear(0, 8), "in_features of Linear must be a positive integer"),
        (lambda: nn.GroupedLinear(-1, 8, 8), "num_groups of GroupedLinear must be a positive"),
        (lambda: nn.LayerNorm(()), "normalized_shape of LayerNorm must be a positive"),
        (lambda: nn.Linear(8, 8, dtype=torch.float64), "must be FP32, FP16 or BF16, not torch.float64"),
        (lambda: nn.Linear(8, 8, tensor_parallel_mode="rows"), "tensor_parallel_mode of Linear must be"),
        (lambda: nn.Linear(4, 8, device="cpu")(X), "Linear takes 4 features, but its input has 8"),
        (lambda: nn.Linear(8, 8).to("meta")(X), "weight of Linear is on meta, but the input is on cpu"),
        (lambda: nn.RMSNorm((2, 8), device="cpu")(X), r"RMSNorm normalises last dims of \[2, 8\]"),
        (lambda: nn.GELU()(X.long()), "GELU takes an FP32, FP16 or BF16 tensor"),
        (lambda: nn.Bias(1, device="cpu")(X[0, 0]), "Bias takes a tensor with features, but its input is 0-d"),
        (lambda: nn.ReGLU()(X[:, :7]), "ReGLU got 7 features, but their number must be even"),
        (lambda: nn.ScaledSReLU()(X, X[0]), r"ScaledSReLU needs its scales for each of \[4\] rows"),
        (lambda: nn.Dropout(1.5), "p of Dropout must be between 0 and 1, but is 1.5"),
        (lambda: nn.Reshape((-1, -1)), "may have one -1 and no other negative size"),
        (lambda: nn.Reshape((-1, 5))(X), r"Reshape cannot give the shape \[-1, 5\] to an input of \[4, 8\]"),
        (lambda: nn.Sequential(nn.ReLU(), nn.Reshape([31]))(X), r"Reshape cannot give the shape \[31\]"),
        (lambda: nn.BasicLinear(8, 8, userbuffers_options={"comm_name": "fc1"}), "cannot honour userbuffers_options"),
        (lambda: nn.GELU()([1.0]), "GELU takes a tensor, but its input is of type list"),
        (lambda: nn.SwiGLU()(X[:, :7]), "SwiGLU got 7 features, but their number must be even"),
        (lambda: nn.SwiGLU(glu_interleave_size=3)(X), "a multiple of twice its glu_interleave_size, 6"),
        (lambda: nn.ScaledSwiGLU()(X, X[0]), r"ScaledSwiGLU needs its scales for each of \[4\] rows, but got \[8\]"),
        (lambda: nn.AddExtraInput()(X, X[:, :2]), "an input of 8 features, and an addend of 2"),
        (lambda: _grouped()(X), "GroupedLinear takes 1 extra inputs, but got 0"),
        (lambda: _grouped()(X, [1, 3]), "needs an int32 or int64 tensor of 2 split sizes, but got list"),
        (lambda: _grouped()(X, SPLITS[:1]), r"tensor of 2 split sizes, but got torch.int64 of shape \[1\]"),
        (lambda: _grouped()(X, SPLITS + 1), r"must add up to its input's 4 rows, but they are \[2, 4\]"),
        (lambda: _grouped()(X, torch.tensor([5, -1])), "split sizes of GroupedLinear must not be negative"),
        (lambda: _mixed()(X, SPLITS), "each group's weight alike in shape, dtype, device and requires_grad"),
        (lambda: nn.DelayedScaling(fp8_format=nn.Format.E5M2), "must be Format.E4M3 or Format.HYBRID"),
        (lambda: nn.Float8BlockScaling(x_block_scaling_dim=2), "at most one 2"),
        (lambda: nn.validate_grouped_mlp_dims(*expert_mlp(2, 64, 64)), "glu_interleave_size must be 32"),
        (lambda: nn.validate_grouped_mlp_dims(*expert_mlp(2, 64, 32, run=32)), "multiples of 64"),
    ],
)
def test_errors_name_the_op_and_the_rule(act, message):
    with pytest.raises(ValueError, match=message):
        act()


def test_fuse_grouped_mlp_ops():
    class Theirs:
        is_supported, is_fc2_bias_supported = staticmethod(lambda: True), staticmethod(lambda: False)

        def __init__(self, *, fc1, swiglu, fc2):
            pass

    def kinds(recipe, kind=nn.GroupedMLP, **options):
        ops = [nn.GELU(), *expert_mlp(2, 64, 64, **options)]
        return [type(op) for op in nn.fuse_grouped_mlp_ops(ops, recipe=RECIPES[recipe], fused_op_cls=kind)][1:]

    apart = [nn.GroupedLinear, nn.ScaledSwiGLU, nn.GroupedLinear]
    assert kinds("plain") == [nn.GroupedMLP] and kinds("mxfp8", Theirs, run=32, bias=False) == [Theirs]
    assert kinds("block", Theirs, run=32, bias=False) == kinds("mxfp8", Theirs, run=32) == apart


@pytest.mark.parametrize(("name", "run"), [("plain", 32), ("block", None), ("block", 32), ("mxfp8", None)])
def test_an_expert_mlp_is_two_gemms_with_nothing_between(name, run):
    mlp, x = expert_mlp(2, 256, 256, run=run, device="cpu", dtype=BF16), torch.empty(512, 256, dtype=BF16)
    if name != "plain":
        with gemm.backend("aten"):
            nn.quantize_weights(mlp, RECIPES[name])
    with gemm.backend("cuda"), under(RECIPES[name]), torch.no_grad():
        (group,) = nn.explain(mlp, x, splits := torch.tensor([1, 511]), x[:, 0].float(), splits).windows
    assert group.rules == ("gated MLP",) and not group.forward.fallbacks
    large = [kernel.scheduler for kernel in group.forward.kernels if kernel.bytes_moved > 1000]
    assert large == ["inner"] * (name != "plain") + ["matmul", "matmul"]
    assert sum("allocate bfloat16" in line for line in group.forward.plan) == 1 + (name == "plain")


NOTHING_JOINS = "the next module, if any, is not fusible, has hooks or an extra output, or updates the same state"


def test_explain_says_what_stays_apart_and_changes_nothing(anywhere):
    norm = torch.nn.BatchNorm1d(8, device=anywhere)
    ops = nn.GroupedLinear(2, 8, 16, device=anywhere), nn.SwiGLU(), nn.GroupedLinear(1, 8, 8, device=anywhere)
    model = nn.Sequential(nn.GELU(), nn.RMSNorm(8, device=anywhere), *ops, norm, nn.Linear(8, 8, device=anywhere))
    before = copy.deepcopy(model.state_dict())
    with nn.autocast():
        report = nn.explain(model, X.to(anywhere), SPLITS, torch.tensor([4]))
    assert [(group.ops, group.ends) for group in report.windows] == [
        (("GELU",), "no rule joins them"),
        (("RMSNorm", "GroupedLinear", "SwiGLU"), "the first layer has 2 groups, and the second 1"),
        (("GroupedLinear",), NOTHING_JOINS),
        (("Linear", "Bias"), NOTHING_JOINS),
    ]
    assert "fused by the rules: norm into linear, activation" in str(report)
    expect_same(model.state_dict(), before)


@pytest.mark.parametrize("backend", ["cpu"], indirect=True)
def test_saved_tensors_are_freed_during_the_backward_pass(device):
    mlp = nn.Sequential(nn.Linear(256, 32, device=device), nn.SwiGLU(), nn.Linear(16, 8, device=device))
    x, dy = torch.randn(512, 256, requires_grad=True), torch.randn(512, 8)

    def step(*, retain_graph):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
            gradients = torch.autograd.grad(y := mlp(x + 1), [x, *mlp.parameters()], dy, retain_graph=retain_graph)
        events = sorted(profile.profiler.kineto_results.events(), key=lambda each: each.start_ns())
        return y, gradients, max(itertools.accumulate(each.nbytes() for each in events if each.name() == "[memory]"))

    (y, expected, retained), (_, gradients, freed) = step(retain_graph=True), step(retain_graph=False)
    assert freed < retained - x.nbytes / 2
    for found in (gradients, torch.autograd.grad(y, [x, *mlp.parameters()], dy)):
        torch.testing.assert_close(found, expected, rtol=0, atol=0)
