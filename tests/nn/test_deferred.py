"""Operations that are made on the meta device, and get their parameters later."""

import pytest
import torch
from layers import RECIPES, compiled, expect_near, expect_same, trained
from support import long

from fusion import nn


def _model(device):
    norm = nn.LayerNorm(8, device=device)
    return nn.Sequential(
        norm, nn.Linear(8, 8, device=device), nn.GroupedLinear(2, 8, 8, device=device), nn.Dropout(0.5)
    )


def _inputs(device):
    return torch.linspace(-1, 1, 32, device=device).view(4, 8).sin(), torch.tensor([1, 3], device=device)


@pytest.mark.parametrize("how", ["eager", "checkpoint", "nested checkpoints", "inference"])
def test_the_first_call_makes_what_the_constructor_would_have(anywhere, how):
    x, splits = _inputs(anywhere)
    torch.manual_seed(0)
    expected = trained(_model(anywhere), [x, splits], x, RECIPES["delayed"])
    model = _model("meta")
    parameters = list(model.parameters())
    torch.manual_seed(0)
    if how == "inference":
        with torch.inference_mode():
            model.eval()(x, splits)
    calls = {
        "checkpoint": lambda *inputs: nn.checkpoint(model, *inputs),
        "nested checkpoints": lambda *inputs: nn.checkpoint(nn.checkpoint, model, *inputs),
    }
    expect_same(trained(model.train(), [x, splits], x, RECIPES["delayed"], calls.get(how)), expected)
    assert all(old is new for old, new in zip(parameters, model.parameters(), strict=True))
    assert model[2].weight1.data_ptr() == model[2].weight0.data_ptr() + model[2].weight0.nbytes


def test_assigned_parameters_and_attributes_stay(anywhere):
    norm, x = nn.LayerNorm(8, device="meta"), _inputs(anywhere)[0]
    norm.weight, norm.bias.tag = torch.nn.Parameter(x[0].clone()), "kept"
    norm.bias.requires_grad_(False)
    norm.register_buffer("mask", x.clone())
    expect_near([norm(x)], [torch.nn.functional.layer_norm(x, [8], x[0])], 1e-5)
    assert norm.bias.tag == "kept" and not norm.bias.requires_grad and norm.mask.equal(x)


@pytest.mark.parametrize("assign", [False, True])
def test_a_loaded_state_dict_is_not_lost(anywhere, assign):
    saved, model = _model(anywhere).eval(), _model("meta").eval()
    model.load_state_dict(saved.state_dict(), assign=assign)
    expect_same(model(*_inputs(anywhere)), saved(*_inputs(anywhere)))


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("is_quantized", [False, True])
def test_values_are_loaded_under_the_keys_that_a_hook_gives_them(anywhere, assign, is_quantized):
    def rename(_, state, *rest):
        state.update({key.removesuffix("_old"): state.pop(key) for key in list(state)})

    with nn.quantized_model_init(is_quantized):
        saved, model = _model(anywhere), _model("meta")
    for each in saved.parameters():
        each.data.add_(1e-3)
    operations = [op for op in model.modules() if isinstance(op, nn.BasicOperation)]
    for op in operations:
        op.register_load_state_dict_pre_hook(rename)
    model.load_state_dict({f"{key}_old": x for key, x in saved.state_dict().items()}, assign=assign)
    expect_same(model.state_dict(), saved.state_dict())


def test_a_load_makes_no_parameter_for_entries_that_a_hook_drops_or_that_are_no_tensors(anywhere):
    op = nn.Bias(8, device="meta")
    with pytest.raises(RuntimeError, match=r"expected torch\.Tensor"):
        op.load_state_dict({"bias": [0.0] * 8}, strict=False)
    op.register_load_state_dict_pre_hook(lambda _, state, *rest: state.clear())
    op.load_state_dict({"bias": torch.ones(8)}, strict=False)
    assert op.bias.is_meta


@pytest.mark.long
def test_the_first_call_may_be_compiled(anywhere):
    torch.compiler.reset()
    model, inputs = _model("meta").eval(), _inputs(anywhere)
    step = compiled(model, anywhere, fullgraph=False)
    first, second = (trained(model, inputs, inputs[0], call=step) for _ in range(2))
    expect_near(first + second, trained(model, inputs, inputs[0]) * 2, 1e-5)


@pytest.mark.parametrize("compiles", [False, long(True)])
def test_an_mlp_that_borrows_its_parameters_as_megatron_does(anywhere, compiles):
    def make(device):
        options = {"device": device, "rng_state_tracker_function": None, "userbuffers_options": None}
        first, second = nn.BasicLinear(8, 16, **options), nn.BasicLinear(8, 8, **options)
        glu = nn.GEGLU(cache_quantized_input=False)
        return nn.Sequential(nn.RMSNorm(8, device=device), first, nn.Bias(16, device=device), glu, second)

    torch.compiler.reset()
    owner, borrower, x = make(anywhere), make("meta"), _inputs(anywhere)[0]
    for name, parameter in owner.named_parameters():
        setattr(borrower[int(name[0])], name[2:], parameter)
    call = compiled(borrower, anywhere) if compiles else None
    for _ in range(2):
        expected = trained(owner, [x], x, RECIPES["delayed"])
        expect_near(trained(borrower, [x], x, RECIPES["delayed"], call), expected, 1e-5)
