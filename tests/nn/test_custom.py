"""A user's own `BasicOperation`."""

import pytest
import torch
from layers import RECIPES, compiled, expect_near, expect_same, trained, under
from support import long

from fusion import nn


class LearnedScale(nn.BasicOperation):
    def __init__(self, device):
        super().__init__()
        self.scaling = torch.nn.Parameter(torch.tensor(1.5, device=device))

    def op_forward(self, ctx, input_, prev_op_grad_output_quantizer, next_op_input_quantizer, power=2):
        if ctx.requires_grad:
            ctx.save_for_backward(input_, None)
            ctx.power, ctx.powers = power, input_**power
        return (input_**power).mul_(self.scaling)

    def op_backward(self, ctx, grad_output):
        x, _ = ctx.saved_tensors
        return grad_output * self.scaling * ctx.power * x ** (ctx.power - 1), [(grad_output * ctx.powers).sum()]


class Butterfly(nn.BasicOperation):
    num_extra_inputs = num_extra_outputs = 1

    def fuser_forward(self, basic_op_ctxs, input_, *, basic_op_extra_inputs, **unused):
        (other,) = basic_op_extra_inputs[0]
        return input_ + other, [(input_ - other,)]

    def fuser_backward(self, basic_op_ctxs, grad_output, *, basic_op_grad_extra_outputs):
        (other,) = basic_op_grad_extra_outputs[0]
        return grad_output + other, [()], [(grad_output - other,)]


@pytest.mark.parametrize(
    ("name", "how"),
    [
        *(("plain", how) for how in ("eager", "checkpoint", "compiled")),
        long("plain", "compiled checkpoint"),
        long("delayed", "compiled checkpoint"),
        long("block", "eager"),
    ],
)
def test_it_runs_between_fusion_groups(anywhere, name, how):
    def results(is_custom):
        torch.manual_seed(0)
        first, scale, last = nn.Linear(8, 8, device=anywhere), LearnedScale(anywhere), nn.Linear(8, 8, device=anywhere)
        model = nn.Sequential(first, scale, Butterfly(), last)

        def custom(x, other):
            return torch.stack(nn.checkpoint(model, x, other) if "checkpoint" in how else model(x, other))

        def plain(x, other):
            y = first(x) ** 2 * scale.scaling
            return torch.stack([last(y + other), y - other])

        call = plain if not is_custom else compiled(custom, anywhere) if "compiled" in how else custom
        return trained(
            model, torch.randn(2, 4, 8, device=anywhere), torch.randn(2, 4, 8, device=anywhere), RECIPES[name], call
        )

    torch.compiler.reset()
    expect_near(results(True), results(False), 1e-5)


@pytest.mark.parametrize("compiles", [False, long(True)])
def test_it_may_return_its_input(anywhere, compiles):
    class ReversedGradient(nn.BasicOperation):
        def op_forward(self, ctx, input_, **unused):
            return input_

        def op_backward(self, ctx, grad_output):
            return -grad_output, ()

    op, (x, dy) = nn.Sequential(ReversedGradient()), torch.randn(2, 3, device=anywhere)
    expect_same(trained(op, [x], dy, call=compiled(op, anywhere) if compiles else None), [x, -dy])


def test_keywords_hooks_and_state(anywhere):
    class Logging(LearnedScale):
        def pre_first_fuser_forward(self):
            calls.append("first")

        def pre_fuser_forward(self, *, requires_grad):
            calls.append(requires_grad)

    op, x, calls = Logging(anywhere), torch.full((2,), 2.0, device=anywhere), []
    expect_same(trained(op, [x], x, call=lambda x: op(x, power=3)), [x * 6, x * 18, x[0] * 16])
    with torch.no_grad(), under(RECIPES["current"]):
        expect_near([nn.Sequential(nn.Quantize(), op)(x)], [x * 3], 1e-6)
    assert calls == ["first", True, False]
    assert list(op.state_dict()) == ["scaling", "_extra_state"] and isinstance(nn.ReLU(), nn.BasicOperation)
    op.load_state_dict(op.state_dict())


def test_mistakes_are_named():
    class Forgetful(LearnedScale):
        def op_backward(self, ctx, grad_output):
            return grad_output, ()

    x = torch.ones(2)
    with pytest.raises(RuntimeError, match="Forgetful must return 1 gradients of parameters, but returned 0"):
        Forgetful("cpu")(x).sum().backward()
    with pytest.raises(NotImplementedError, match="BasicOperation has no op_forward"):
        nn.BasicOperation()(x)
    with pytest.raises(TypeError, match="ReLU takes no keywords, but got power"):
        nn.ReLU()(x, power=2)
    with pytest.raises(TypeError, match="would never call its op_forward; derive it from BasicOperation"):
        type("Mine", (nn.ReLU,), {"op_forward": LearnedScale.op_forward})
