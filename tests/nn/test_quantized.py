"""Quantised tensors, and frozen weights."""

import copy
import io
import operator

import pytest
import torch
from layers import RECIPES, expect_near, expect_same, expert_mlp, rounded, trained, under

from fusion import nn

QUANTISING = [name for name in RECIPES if name != "plain"]


@pytest.mark.parametrize("name", QUANTISING)
@pytest.mark.parametrize("role", ["input", "weight"])
def test_a_quantised_tensor_acts_as_its_values(anywhere, name, role):
    x = (torch.randn(3, 50, 170) * 3).to(anywhere).requires_grad_()
    q = nn.Quantizer(RECIPES[name], role)(x)
    expected = rounded(x.detach().cpu().flatten(0, 1), RECIPES[name], role).view(x.shape)
    assert nn.is_quantized_tensor(q) and (q.shape, q.dtype, q.device) == (x.shape, x.dtype, x.device)
    assert sum(array.nbytes for array in q.arrays) < 0.3 * x.nbytes
    expect_near(
        [q.dequantize(), q * 2, q.view(-1), q[1]], [expected, expected * 2, expected.view(-1), expected[1]], 1e-6
    )
    expect_same(torch.tensor(q.detach().cpu().numpy()), q.detach().dequantize().cpu())
    assert nn.is_quantized_tensor(q.view(150, 170)) and nn.maybe_dequantize(q, torch.half).dtype is torch.half
    (q.dequantize() * 3).sum().backward()
    assert (x.grad == 3).all()


WRITES = {
    "an out of another shape": lambda q, x: torch.add(x[:0], 1, out=q),
    "a new layout": lambda q, x: q.t_(),
    "a new size": lambda q, x: q.resize_(4, 32),
    "an item": lambda q, x: operator.setitem(q, 0, 5.0),
    "a slice": lambda q, x: operator.setitem(q, slice(1, 3), x[1:3]),
    "every other row": lambda q, x: operator.setitem(q, slice(None, None, 2), x[::2]),
    "rows in another order": lambda q, x: operator.setitem(q, list(range(7, -1, -1)), x),
    "a row": lambda q, x: q[1].copy_(x[1]),
    "a row of its data": lambda q, x: q.data[1].zero_(),
    "an item of a row": lambda q, x: operator.setitem(q.detach()[1], 2, 5.0),
    "a transpose": lambda q, x: q.T.mul_(2),
    "flattened": lambda q, x: q.flatten().fill_(1),
    "a chunk of a transpose": lambda q, x: q.t().chunk(2)[1].add_(1),
    "unbound rows": lambda q, x: torch._foreach_zero_(list(q)),
    "an unsafe chunk": lambda q, x: q.unsafe_chunk(2)[0].zero_(),
    "a tensor set to it": lambda q, x: x.new_empty(0).set_(q).zero_(),
    "a diagonal": lambda q, x: q.diagonal().zero_(),
    "its bits": lambda q, x: q.view(torch.int32).zero_(),
    "a view as out": lambda q, x: torch.neg(x[0], out=q[0]),
    "a view's data": lambda q, x: setattr(q[0], "data", x[0]),
}


@pytest.mark.filterwarnings("ignore:An output with one or more elements was resized")
@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_write_through_a_view_raises(anywhere, write, mode):
    x = torch.randn(8, 32, device=anywhere)
    q = nn.Quantizer(RECIPES["current"])(x)
    before = x.clone(), q.dequantize()
    with pytest.raises(RuntimeError, match="would write into a quantised tensor"), mode():
        WRITES[write](q, x)
    expect_same((x, q.dequantize()), before)


UPDATES = {
    "add_": lambda q, x: q.add_(x, alpha=0.5),
    "its data": lambda q, x: q.data.mul_(3),
    "itself": lambda q, x: q.sub_(q),
    "with other leading dims": lambda q, x: q.view(2, 4, 32).addcmul_(x.view(2, 4, 32), x[0]),
    "a mask": lambda q, x: q.masked_fill_(x > 0, 9),
    "one of a list": lambda q, x: torch._foreach_add_([x.clone(), q], 1),
    "copied in a list": lambda q, x: torch._foreach_copy_([q], [x]),
    "out": lambda q, x: torch.add(q, x, out=q),
    "one of several outs": lambda q, x: torch.sort(x, out=(q, x.long())),
    "filled": lambda q, x: q.fill_(0.3),
}


@pytest.mark.parametrize("update", UPDATES)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_in_place_ops_round_only_their_last_result(anywhere, update, mode):
    x, quantize = torch.randn(8, 32, device=anywhere), nn.Quantizer(RECIPES["current"], columnwise=True)
    q = quantize(x.flip(0))
    plain = q.dequantize()
    for each in (q, plain):
        with mode():
            UPDATES[update](each, x)
        UPDATES[update](each, x / 7)
    expect_same([x.float() for x in q.arrays], [x.float() for x in quantize(plain).arrays])


def test_updates_below_the_rounding_step_add_up_until_the_values_are_replaced(anywhere):
    x = torch.ones(2, 32, device=anywhere)
    q = nn.Quantizer(RECIPES["block"])(x)
    for _ in range(32):
        assert q.add_(2**-7) is q
    twin = q.clone()
    expect_same([q.dequantize(), q.master], [x * 1.25] * 2)
    expect_same([q.quantize_(x).add_(2**-7).master, twin.master], [x + 2**-7, x * 1.25])
    q.free_master()
    assert q.copy_(x * 2).zero_().master is None


def test_a_backward_pass_raises_if_its_weight_has_been_updated(anywhere):
    layer = nn.BasicLinear(32, 32, device=anywhere)
    nn.quantize_weights(layer, RECIPES["block"])
    y = layer(torch.randn(4, 32, device=anywhere, requires_grad=True))
    layer.weight.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


VIEWS = [lambda x: x[1:, ::2].T[3], lambda x: x.view(-1)[5:9], lambda x: x.T, lambda x: x.expand(2, 8, 32)]


@pytest.mark.parametrize("view", VIEWS)
def test_a_view_follows_its_quantised_tensor_and_a_copy_is_free_to_change(anywhere, view):
    x = torch.randn(8, 32, device=anywhere, requires_grad=True)
    q = nn.Quantizer(RECIPES["current"])(x)
    expect_same(*(torch.autograd.grad(view(each).sum(), x) for each in (q, x)))
    part, file = view(q.detach()), io.BytesIO()
    q.data.copy_(-x.detach())
    expected = view(q.detach().dequantize())
    torch.save(part, file)
    found = [part.clone().add_(0), nn.maybe_dequantize(part), torch.load(io.BytesIO(file.getvalue()))]
    expect_same([*found, copy.deepcopy(part).clone(), nn.GELU()(part)], [*[expected] * 4, nn.GELU()(expected)])
    assert part.tolist() == expected.tolist() and not nn.is_quantized_tensor(part)


def test_compiled_code_reads_views_of_a_quantised_tensor(anywhere):
    def function(q, rows):
        return torch.nn.functional.linear(rows, q)[:, 1:] + q.T[0, 1:], q[2]

    q = nn.Quantizer(RECIPES["current"])(torch.randn(8, 32, device=anywhere))
    found = torch.compile(function, backend="aot_eager", fullgraph=True)(q, q[3:5])
    expect_near(found, function(q.dequantize(), q.dequantize()[3:5]), 1e-6)


REPLACEMENTS = {
    "copy_": lambda q, x: q.copy_(x),
    "[:]": lambda q, x: operator.setitem(q, slice(None), x),
    "[...]": lambda q, x: operator.setitem(q, ..., x),
    "[()]": lambda q, x: operator.setitem(q, (), x),
    "[:8, :]": lambda q, x: operator.setitem(q, (slice(8), slice(None)), x),
    "data": lambda q, x: setattr(q, "data", x),
    "quantised data": lambda q, x: setattr(q, "data", nn.Quantizer(RECIPES["current"])(x)),
}


@pytest.mark.parametrize("replace", REPLACEMENTS)
def test_a_quantised_tensor_can_be_replaced_whole_and_added_to_another(anywhere, replace):
    x, quantize = torch.randn(8, 32, device=anywhere), nn.Quantizer(RECIPES["current"])
    q, expected = quantize(-x), quantize(x).dequantize()
    REPLACEMENTS[replace](q, x)
    expect_same([q.dequantize(), torch.zeros_like(x).add_(q)], [expected, expected])


def test_a_new_dtype_keeps_a_quantised_weights_bits(anywhere):
    layer = nn.BasicLinear(32, 32, device=anywhere)
    nn.quantize_weights(layer, RECIPES["current"])
    before = layer.weight.dequantize()
    layer.bfloat16()
    assert layer.weight.dtype is torch.bfloat16
    expect_same([layer.weight.dequantize(torch.float32)], [before])


def test_a_quantised_tensor_moves_to_shared_memory(anywhere):
    q = nn.Quantizer(RECIPES["current"])(torch.randn(8, 32, device=anywhere))
    before = q.dequantize()
    assert q.is_shared() == q.is_cuda and q.share_memory_().is_shared()
    expect_same([q.dequantize()], [before])


def test_ops_that_only_sometimes_write_can_read_a_quantised_tensor(anywhere):
    def results(gradient):
        weight = torch.nn.Parameter(torch.ones(32, device=anywhere))
        weight.grad = gradient
        torch.optim.AdamW([weight], fused=True).step()
        return weight.detach(), torch.nn.functional.batch_norm(weight.detach()[None], gradient, gradient)

    q = nn.Quantizer(RECIPES["current"])(torch.rand(32, device=anywhere))
    expect_same(results(q), results(q.dequantize()))


@pytest.mark.parametrize("name", ["current", "block", "mxfp8"])
def test_a_layer_reads_a_quantised_input_as_it_is(anywhere, name):
    op, x = nn.Linear(160, 160, bias=False, device=anywhere), torch.randn(2, 70, 160, device=anywhere)
    quantize = nn.Quantizer(RECIPES[name], columnwise=True)
    expected = trained(op, [x], x, RECIPES[name])
    expect_same(trained(op, [x], x, RECIPES[name], lambda x: op(quantize(x))), expected)
    expect_same(trained(op, [x], x, RECIPES[name], nn.Sequential(nn.Quantize(), op)), expected)


def test_quantize_rounds_what_it_is_asked_to_and_only_under_autocast(anywhere):
    x, recipe = torch.randn(6, 40, device=anywhere), RECIPES["current"]
    assert nn.Quantize()(x) is x
    values, gradients = (rounded(x.cpu(), recipe, role) for role in ("input", "gradient"))
    expect_near(trained(nn.Quantize(), [x], x, recipe), [values, x], 1e-6)
    expect_near(trained(nn.Quantize(False, True), [x], x, recipe), [x, gradients], 1e-6)
    with under(recipe):
        q = nn.Quantize()(x)
        expect_same(nn.Quantize()(q).arrays, q.arrays)


def test_metadata(anywhere):
    x, delayed = torch.full((2, 16), 4.0, device=anywhere), nn.Quantizer(RECIPES["delayed"])
    meta, slot = nn.get_fp8_meta_from_fp8_tensor(nn.Quantizer(RECIPES["current"])(x))
    assert meta["scaling_fwd"].scale[slot].item() == pytest.approx(112)
    assert meta["scaling_fwd"].amax_history.shape == (1, 1)
    meta, slot = nn.get_fp8_meta_from_fp8_tensor(delayed(x))
    assert meta["scaling_fwd"].amax_history[0, slot] == 4
    delayed.update()
    assert meta["scaling_fwd"].scale[slot] == 112
    assert nn.maybe_dequantize(x) is x and nn.maybe_dequantize(x.T).is_contiguous()


@pytest.mark.parametrize(("name", "single"), [("block", False), ("block", True), ("current", False), ("nvfp4", False)])
def test_frozen_weights_give_the_same_results_and_can_be_saved(anywhere, name, single):
    def made():
        mlp = expert_mlp(2, 48, 32, device=anywhere, dtype=torch.bfloat16, single_grouped_weight=single)
        return mlp.append(nn.Linear(48, 16, device=anywhere, dtype=torch.bfloat16))

    def result(model):
        with under(RECIPES[name]), torch.inference_mode():
            assert not any(group.stacked for group in nn.explain(model, x, splits, x[:, 0], splits).windows)
            return model(x, splits, x[:, 0], splits)

    x, splits = torch.randn(9, 48, device=anywhere, dtype=torch.bfloat16), torch.tensor([4, 5], device=anywhere)
    model, others = made(), [made(), made()]
    expected, plain, file = result(model), copy.deepcopy(model.state_dict()), io.BytesIO()
    for each in (model, *others):
        nn.quantize_weights(each, RECIPES[name])
    assert all(nn.is_quantized_tensor(x) != ("bias" in key) for key, x in model.named_parameters())
    torch.save(model.state_dict(), file)
    others[0].load_state_dict(plain)
    others[1].load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    expect_same([result(each) for each in (model, *others)], [expected] * 3)


def test_what_needs_memory_of_a_quantised_tensor_raises(anywhere):
    q = nn.Quantizer(RECIPES["block"])(torch.randn(4, 32, device=anywhere))
    plain = torch.ones(3, device=anywhere)
    for x in (q, q[1]):
        with pytest.raises(RuntimeError, match="incompatible tensor type"):
            plain.data = x
        with pytest.raises(BufferError, match="no memory of its own"):
            torch.from_dlpack(x)
        with pytest.raises(RuntimeError, match="would write into a quantised tensor"):
            x.apply_(abs)
    assert plain.tolist() == [1, 1, 1]
    plain.data = q[1].clone()
    assert plain.equal(q.dequantize()[1]) and f"{q[1, 2]:.3f}" == f"{plain[2]:.3f}"
    assert q[1].share_memory_().is_shared() and q.is_shared()
