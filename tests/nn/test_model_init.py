"""Models whose weights are quantised and trainable."""

import copy
import io

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from layers import RECIPES, expect_near, expect_same, reference, trained, under

import fusion
from fusion import nn

LONG = pytest.mark.long
BF16 = torch.bfloat16


def built(recipe, device, single=False, dtype=None, **options):
    with nn.quantized_model_init(recipe is not None, recipe, **options):
        dense = nn.Linear(32, 32, device=device, dtype=dtype)
        return nn.Sequential(
            dense, nn.GroupedLinear(2, 32, 32, device=device, dtype=dtype, single_grouped_weight=single)
        )


def weights_of(model):
    return [x for name, x in model.named_parameters() if "weight" in name]


def bits_of(model):
    return [array.float() for x in weights_of(model) for array in x.arrays]


def train(model, optimizer, recipe, seeds, call=None):
    """Fits `y = -x`, and gives the losses."""
    first, losses = next(model.parameters()), []
    for seed in seeds:
        torch.manual_seed(seed)
        x = torch.randn(16, 32).to(first.device, first.dtype)
        with under(recipe):
            loss = ((call or model)(x, torch.tensor([7, 9], device=x.device)) + x).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def reloaded(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize(
    ("name", "single", "dtype"),
    [
        ("delayed", False, torch.float32),
        ("block", True, BF16),
        *(pytest.param(name, False, BF16, marks=LONG) for name in ("delayed", "current", "block", "mxfp8", "nvfp4")),
        *(pytest.param(name, True, torch.float32, marks=LONG) for name in ("current", "mxfp8", "nvfp4")),
    ],
)
@pytest.mark.parametrize("saved_steps", [0, 2])
def test_training_resumes_bit_for_bit(anywhere, name, single, dtype, saved_steps):
    recipe = RECIPES[name]
    model, resumed = (built(recipe, anywhere, single, dtype) for _ in range(2))
    optimizer, its_twin = (torch.optim.AdamW(each.parameters(), 2e-3) for each in (model, resumed))
    assert all(nn.is_quantized_tensor(x) and x.requires_grad and x.master is None for x in weights_of(model))
    train(model, optimizer, recipe, range(saved_steps))
    resumed.load_state_dict(reloaded(model.state_dict()))
    its_twin.load_state_dict(reloaded(optimizer.state_dict()))
    expect_same(bits_of(resumed), bits_of(model))
    assert train(resumed, its_twin, recipe, range(2, 4)) == train(model, optimizer, recipe, range(2, 4))
    expect_same([resumed.state_dict(), bits_of(resumed)], [model.state_dict(), bits_of(model)])


OPTIMIZERS = {
    "SGD": lambda x: torch.optim.SGD(x, 0.01, momentum=0.9),
    "AdamW": lambda x: torch.optim.AdamW(x, 1e-4),
    "foreach": lambda x: torch.optim.AdamW(x, 1e-4, foreach=True),
    "fused": lambda x: torch.optim.AdamW(x, 1e-4, fused=True),
    "RMSprop": lambda x: torch.optim.RMSprop(x, 1e-4),
}


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_an_optimiser_loses_no_update_to_rounding(anywhere, optimizer):
    """Every step is far smaller than the gap between two FP8 values."""
    recipe = RECIPES["block"]
    model, plain = built(recipe, anywhere, True, BF16).float(), built(None, anywhere, True)
    plain.load_state_dict(model.state_dict())
    optimizers = [OPTIMIZERS[optimizer](each.parameters()) for each in (model, plain)]
    for _ in range(3):
        for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
            theirs.grad = torch.randn_like(theirs) / 100
            ours.grad = theirs.grad.clone()
        for each in optimizers:
            each.step()
    expect_same([x.master for x in weights_of(model)], weights_of(plain))
    nn.quantize_weights(plain, recipe)
    expect_same(bits_of(model), bits_of(plain))


@LONG
@pytest.mark.parametrize("name", ["delayed", "current", "block", "mxfp8", "nvfp4"])
def test_the_loss_falls_as_it_does_with_plain_weights(anywhere, name):
    model, plain = built(RECIPES[name], anywhere), built(None, anywhere)
    plain.load_state_dict(model.state_dict())
    ours, theirs = (train(x, torch.optim.Adam(x.parameters(), 3e-3), RECIPES[name], [0] * 40) for x in (model, plain))
    assert ours[-1] < 0.3 * ours[0] and ours[-1] == pytest.approx(theirs[-1], rel=0.2)


@LONG
@pytest.mark.parametrize("backend", ["cpu", "emulator", "cuda"], indirect=True)
@pytest.mark.parametrize("name", ["plain", "current", "block"])
@pytest.mark.parametrize("single", [False, True])
def test_generated_kernels_give_the_gradients_of_the_quantised_values(device, name, single):
    model = built(RECIPES[name] or RECIPES["block"], device, single)
    inputs = [torch.randn(16, 32, device=device), torch.tensor([7, 9], device=device)]
    weights_of(model)[-1].data.mul_(1.1)
    expected = reference(model, inputs, inputs[0], RECIPES[name])
    expect_near(trained(model, inputs, inputs[0], RECIPES[name]), expected, 5e-3)


@LONG
@pytest.mark.parametrize("compiler", ["aot_eager", "fusion"])
@pytest.mark.parametrize("quantized", [False, True])
def test_a_compiled_model_and_optimiser_train_as_eager_ones_do(anywhere, compiler, quantized):
    recipe = RECIPES["block"]
    model = built(recipe if quantized else None, anywhere, True)
    twin = copy.deepcopy(model)
    optimizer, its_twin = (torch.optim.SGD(each.parameters(), 0.01) for each in (model, twin))
    its_twin.step = torch.compile(its_twin.step, backend=compiler)
    found = train(twin, its_twin, recipe, range(3), torch.compile(twin, backend=compiler, fullgraph=True))
    assert found == pytest.approx(train(model, optimizer, recipe, range(3)), rel=1e-3)
    ours, theirs = ([x for key, x in each.state_dict().items() if "extra" not in key] for each in (twin, model))
    expect_near(ours, theirs, 1e-3)


def test_the_context_nests_and_keeps_initial_values_on_request(anywhere):
    torch.manual_seed(0)
    plain = built(None, anywhere)
    torch.manual_seed(0)
    model = built(RECIPES["delayed"], anywhere, preserve_high_precision_init_val=True).to(anywhere)
    expect_same([x.get_high_precision_init_val() for x in weights_of(model)], [x.cpu() for x in weights_of(plain)])
    model[0].weight.clear_high_precision_init_val()
    assert model[0].weight.get_high_precision_init_val() is None
    with nn.fp8_model_init():
        assert not nn.is_quantized_tensor(built(None, anywhere)[0].weight)
        weight = nn.Linear(32, 32, device=anywhere).weight
    assert nn.is_quantized_tensor(weight) and not hasattr(weight, "get_high_precision_init_val")
    assert not nn.is_quantized_tensor(nn.Linear(32, 32, device=anywhere).weight)


@pytest.mark.parametrize("single", [False, True])
def test_the_first_call_quantises_meta_weights_that_an_optimiser_already_has(anywhere, single):
    def after_a_step(device):
        torch.manual_seed(0)
        model = built(RECIPES["delayed"], device, single)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        with under(RECIPES["delayed"]):
            model(torch.ones(4, 32, device=anywhere), torch.tensor([1, 3], device=anywhere)).sum().backward()
        optimizer.step()
        return model.state_dict(), bits_of(model)

    expect_same(after_a_step("meta"), after_a_step(anywhere))


@pytest.mark.parametrize("how", ["to_empty", "assign", "load"])
def test_meta_weights_are_quantised_when_they_get_memory(anywhere, how):
    model, late = built(RECIPES["delayed"], anywhere), built(RECIPES["delayed"], "meta")
    model[0].weight.data.add_(1e-3)
    late = late.to_empty(device=anywhere) if how == "to_empty" else late
    late.load_state_dict(model.state_dict(), assign=how == "assign")
    expect_same([late.state_dict(), bits_of(late)], [model.state_dict(), bits_of(model)])
    assert all(x.requires_grad for x in late.parameters())


def _through_a_distributed_checkpoint(model, folder):
    other = built(RECIPES["delayed"], model[0].weight.device)
    dcp.save(model.state_dict(), checkpoint_id=folder)
    dcp.load(state := other.state_dict(), checkpoint_id=folder)
    other.load_state_dict(state)
    return other


def _pickled(model, folder):
    torch.save(model, folder / "model.pt")
    return torch.load(folder / "model.pt", weights_only=False)


COPIES = {
    "deepcopy": lambda model, _: copy.deepcopy(model),
    "pickle": _pickled,
    "moved": lambda model, _: model._apply(torch.clone),
    "shared": lambda model, _: model.share_memory(),
    "checkpoint": _through_a_distributed_checkpoint,
}


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("how", COPIES)
def test_a_copy_keeps_the_master_copies_and_the_groups_side_by_side(anywhere, tmp_path, how):
    model = built(RECIPES["delayed"], anywhere)
    for weight in weights_of(model):
        weight.data.add_(1e-4)
        weight.allreduce = False
    expected = copy.deepcopy([[x.master for x in weights_of(model)], bits_of(model)])
    other = COPIES[how](model, tmp_path)
    expect_same([[x.master for x in weights_of(other)], bits_of(other)], expected)
    assert how == "checkpoint" or other[0].weight.allreduce is False
    first, second = other[1].weight0.arrays[0], other[1].weight1.arrays[0]
    assert second.data_ptr() == first.data_ptr() + first.nbytes


def test_saved_arrays_apply_only_to_the_values_that_they_were_saved_with(anywhere):
    """The block's largest value is rounded down to a power of two times 448, so its scale cannot be found again."""
    with nn.quantized_model_init(recipe=RECIPES["block"]):
        layer, other = (nn.BasicLinear(32, 32, device=anywhere) for _ in range(2))
    layer.weight.quantize_(torch.full((32, 32), 225.0))
    other.load_state_dict(state := layer.state_dict())
    assert [x.float().max().item() for x in other.weight.arrays] == [224, 1] and other.weight.master is None
    other.load_state_dict(state | {"weight": -state["weight"]})
    assert (other.weight == -224).all()
    with pytest.raises(ValueError, match="is damaged"):
        other.load_state_dict(state | {"_extra_state": state["_extra_state"][:-1]})


def test_a_load_reads_the_entries_as_a_hook_has_left_them(anywhere):
    layer, other = (built(RECIPES["block"], anywhere)[0].basic_ops[0] for _ in range(2))
    layer.weight.data.add_(1e-4)
    other.register_load_state_dict_pre_hook(lambda _, state, *rest: state.update(layer.state_dict()))
    other.load_state_dict({"_extra_state": torch.ones(30, dtype=torch.uint8)})
    expect_same(other.weight.master, layer.weight.master)


def test_a_state_dict_of_the_weights_themselves_loads_their_master_copies(anywhere):
    model, other = (built(RECIPES["block"], anywhere) for _ in range(2))
    for weight in weights_of(model):
        weight.data.add_(1e-4)
    other.load_state_dict(model.state_dict(keep_vars=True))
    expect_same([other.state_dict(), bits_of(other)], [model.state_dict(), bits_of(model)])


def test_an_initialiser_transforms_uniform_numbers_before_they_are_rounded(anywhere):
    """Torch 2.11's `trunc_normal_` does this. A number that was rounded to 1 would become infinite."""
    weights = [built(recipe, anywhere)[0].weight.data for recipe in (RECIPES["block"], None)]
    for each in weights:
        torch.manual_seed(0)
        each.uniform_(-1, 1).erfinv_()
    expect_near(weights[:1], weights[1:], 0.04)


@pytest.mark.parametrize("name", ["plain", "block"])
def test_a_write_into_one_groups_tensor_changes_the_single_weight(anywhere, name):
    op = copy.deepcopy(built(RECIPES[name], anywhere, True, BF16))[1]
    first, members = op.weight.detach()[0].clone(), op.weight.split_into_quantized_tensors()
    assert [nn.is_quantized_tensor(x) for x in members] == [name != "plain"] * 2
    op.weight.quantized_tensors[1].copy_(torch.ones(32, 32))
    members[1].add_(2**-5)
    op.weight.data.mul_(2)
    members[1].add_(3 * 2**-4)
    expect_same(op.weight.detach().clone().unbind(), (first * 2, torch.full_like(first, 2.25)))
    expect_same([members[0] + 0], [first * 2])


@pytest.mark.parametrize(("name", "single"), [("plain", False), ("plain", True), ("delayed", False)])
def test_safetensors_saves_and_loads_a_model(anywhere, tmp_path, name, single):
    safetensors = pytest.importorskip("safetensors.torch")
    model, other = (built(RECIPES[name], anywhere, single) for _ in range(2))
    train(model, torch.optim.SGD(model.parameters(), 0.1), RECIPES["delayed"], [0])
    safetensors.save_model(model, tmp_path / "model.safetensors")
    safetensors.load_model(other, tmp_path / "model.safetensors")
    expect_same(other.state_dict(), model.state_dict())


@pytest.mark.parametrize("how", ["deepcopy", "pickle"])
def test_a_state_dict_shares_the_groups_memory_and_outlives_it(anywhere, tmp_path, how):
    op = COPIES[how](nn.GroupedLinear(2, 256, 256, device=anywhere), tmp_path)
    state, version = op.state_dict(), op.weight1._version
    state["weight1"].fill_(3)
    assert (op.weight1 == 3).all() and op.weight1._version > version and not (op.weight0 == 3).any()
    op.share_memory()
    del op
    assert (state["weight1"] == 3).all()


@LONG
def test_explain_undoes_a_write_into_a_single_weight(anywhere):
    op = nn.GroupedLinear(2, 8, 8, device=anywhere, single_grouped_weight=True).requires_grad_(False)
    before = op.weight.clone()
    fusion.explain(lambda: op.weight.mul_(2))
    assert op.weight.equal(before)


@LONG
def test_collectives_and_data_parallelism_write_into_quantised_weights():
    recipe = RECIPES["block"]
    twin = copy.deepcopy(model := built(recipe, "cpu"))
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        with fusion.gemm.backend("aten"):
            dist.all_gather_into_tensor(model[0].weight.data, torch.eye(32))
            twin[0].weight.quantize_(torch.eye(32))
            wrapped = torch.nn.parallel.DistributedDataParallel(model)
            ours, theirs = (train(x, torch.optim.SGD(x.parameters(), 0.1), recipe, range(3)) for x in (wrapped, twin))
            lone = torch.nn.parallel.DistributedDataParallel(model[0].basic_ops[0]).module.weight.data
            dist.all_gather_into_tensor(lone.view(-1), torch.eye(32).view(-1))
            expect_same(lone.dequantize(), torch.eye(32))
            with pytest.raises(RuntimeError, match="through a view"):
                dist.broadcast(lone[0], 0)
    finally:
        dist.destroy_process_group()
    assert ours == theirs
