"""Models of many architectures train in BF16 as in eager, and leave to ATen only what libraries do best."""

import copy
import re

import pytest
import torch
from ecosystem.zoo import ZOO
from torch.utils._pytree import tree_leaves

import fusion

pytestmark = pytest.mark.long

MAY_FALL_BACK = {
    "matmuls": r"(add|b|badd|_grouped_)?mm",
    "triangular solves, which are BLAS calls too": r"linalg_solve_triangular",
    "attention": r"_scaled_dot_product_\w+",
    "convolution": r"convolution(_backward)?",
    "sorting": r"sort|topk",
    "shapes that depend on data": r"nonzero|_local_scalar_dense",
}


def without_dropout(model):
    """The model in training mode, so that norms use the batch's statistics. Our random numbers are not eager's."""
    for module in model.train().modules():
        for name, value in vars(module).items():
            if isinstance(value, float) and ("drop" in name or name == "p" or name.endswith("_prob")):
                setattr(module, name, 0.0)
    return model


def moved(batch, device, dtype):
    def move(x):
        return x.to(device, dtype if x.is_floating_point() else None) if torch.is_tensor(x) else x

    return {name: move(x) for name, x in batch.items()}


def step(model, function, batch):
    """The model's outputs and buffers, and its gradients for a fixed, random direction of every output."""
    outputs = [x for x in tree_leaves(function(**batch)) if torch.is_tensor(x) and x.requires_grad]
    generator = torch.Generator().manual_seed(0)
    sum((x.float() * torch.randn(x.shape, generator=generator).to(x.device)).mean() for x in outputs).backward()
    gradients = [each.grad for each in model.parameters() if each.grad is not None]
    buffers = [each for each in model.buffers() if each.is_floating_point()]
    return {"outputs": outputs, "gradients": gradients, "buffers": buffers}


def flat(tensors):
    return torch.cat([torch.zeros(0), *(x.detach().cpu().float().flatten() for x in tensors)])


@pytest.mark.parametrize("backend", ["cpu", "cuda"], indirect=True)
@pytest.mark.parametrize("name", ZOO)
def test_a_model_is_as_close_to_fp32_as_eager_is_and_only_library_ops_fall_back(backend, name):
    model, batch = ZOO[name]()
    model, batch = (
        without_dropout(model).to(backend.device, torch.bfloat16),
        moved(batch, backend.device, torch.bfloat16),
    )
    in_eager, in_fp32 = copy.deepcopy(model), copy.deepcopy(model).float()
    exact = step(in_fp32, in_fp32, moved(batch, backend.device, torch.float32))
    eager = step(in_eager, in_eager, batch)
    ours = step(model, torch.compile(model, backend="fusion", options={"strict": True}), batch)

    for part, wanted in exact.items():
        assert [(x.shape, x.dtype) for x in ours[part]] == [(x.shape, x.dtype) for x in eager[part]], part
        eagers_error = (flat(eager[part]) - flat(wanted)).norm()
        assert eagers_error <= 0.25 * flat(wanted).norm(), f"eager's {part} are too noisy to judge ours by"
        assert (flat(ours[part]) - flat(wanted)).norm() <= 1.5 * eagers_error, part
        # A fault in one small tensor would vanish in the norm of them all.
        for got, theirs, x in zip(ours[part], eager[part], wanted):
            assert (got - x).norm() <= 4 * (theirs - x).norm() + 0.05 * x.norm() + 0.01 * eagers_error, (part, x.shape)

    report, allowed = fusion.explain(model, **batch), "|".join(MAY_FALL_BACK.values())
    assert report.kernels
    assert not {each for each in report.fallbacks if not re.fullmatch(rf"aten\.({allowed})\.\w+", each.op)}
