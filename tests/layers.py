"""FP64 references for `fusion.nn`, in plain torch under autograd."""

import functools
import itertools

import torch
import torch.nn.functional as F
from quantized import E2M1_SIZES, block_amax, spread

from fusion import nn

RECIPES = {
    "plain": None,
    "delayed": nn.DelayedScaling(amax_history_len=4),
    "current": nn.Float8CurrentScaling(),
    "block": nn.Float8BlockScaling(),
    "mxfp8": nn.MXFP8BlockScaling(),
    "nvfp4": nn.NVFP4BlockScaling(),
}


def under(recipe):
    return nn.autocast(recipe is not None, recipe=recipe)


def tolerances(name, dtype):
    """Transformer Engine's for each element, and ours for a whole tensor."""
    if name == "plain":
        bounds = {torch.float32: (1e-3, 1e-5, 1e-5), torch.float16: (1e-3, 1e-5, 1e-3)}
        return bounds.get(dtype, (1.6e-2, 1e-5, 8e-3))
    return (0.25, 0.125, 0.12) if name == "nvfp4" else (0.125, 0.0675, 0.06)


def compiled(function, device, compiler="fusion", **options):
    if compiler == "fusion" and device.type == "cpu":
        options["options"] = {"backend": "aten"}
    return torch.compile(function, backend=compiler, **{"fullgraph": True, **options})


def expert_mlp(groups, hidden, inner, *, run=None, clamped=False, scale_bias=False, **options):
    glu = nn.ScaledClampedQGeGLU(run, limit=0.5) if clamped else nn.ScaledSwiGLU(run)
    first = nn.GroupedLinear(groups, hidden, 2 * inner, **options)
    return nn.Sequential(first, glu, nn.GroupedLinear(groups, inner, hidden, scale_bias=scale_bias, **options))


def grid(*shape, low=0.0, high=1.0, dtype=torch.float32, device="cpu"):
    """Uniform values that E4M3 holds exactly."""
    return torch.empty(shape).uniform_(low, high).to(torch.float8_e4m3fn).to(device, dtype)


def fill(module, low=0.0, high=1.0):
    with torch.no_grad():
        for each in module.parameters():
            each.copy_(grid(*each.shape, low=low, high=high))
    return module


def rounded(x, recipe, role):
    """The values that the rows of a matrix stand for, once quantised. Delayed scaling is taken at its first step."""
    x, is_weight = x.float(), role == "weight"
    if recipe is None or not x.numel():
        return x.double()
    if recipe.nvfp4():
        height, factor = 16 if is_weight else 1, 448 * 6 / x.abs().max()
        scales = (block_amax(x * factor, height, 16) / 6).to(torch.float8_e4m3fn)
        scales = spread(scales, height, 16, x.shape)
        nearest = ((x * factor / scales).abs()[..., None] - E2M1_SIZES).abs().argmin(-1)
        return (E2M1_SIZES[nearest] * x.sign() * scales).double() / factor
    dtype = torch.float8_e5m2 if role == "gradient" and recipe.fp8_format is nn.Format.HYBRID else torch.float8_e4m3fn
    most, block = torch.finfo(dtype).max, x.shape
    if recipe.mxfp8() or recipe.float8_block_scaling():
        block = (1, 32) if recipe.mxfp8() else (128 if is_weight else 1, 128)
    amax = spread(block_amax(x, *block), *block, x.shape)
    factor = torch.ones(()) if recipe.delayed() else (torch.tensor(most) / amax).nan_to_num(1, 1)
    if recipe.mxfp8() or recipe.float8_block_scaling():
        factor = 2 ** factor.double().log2().floor().float()
    return (x * factor).clamp(-most, most).to(dtype).double() / factor


class _QuantisedProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, recipe):
        ctx.kept = x, weight, recipe
        return rounded(x, recipe, "input") @ rounded(weight, recipe, "weight").T

    @staticmethod
    def backward(ctx, dy):
        x, weight, recipe = ctx.kept
        dx = rounded(dy, recipe, "gradient") @ rounded(weight.T, recipe, "weight").T
        return dx, rounded(dy.T, recipe, "gradient") @ rounded(x.T, recipe, "input").T, None


def _product(x, weight, recipe):
    return x @ weight.T if recipe is None else _QuantisedProduct.apply(x, weight, recipe)


def _gated(op, x):
    run = op.glu_interleave_size or x.size(-1) // 2
    a, b = (each.flatten(-2) for each in x.unflatten(-1, (-1, 2, run)).unbind(-2))
    if op.limit is None:
        return F.silu(a) * b
    a = a.clamp(max=op.limit)
    return a * torch.sigmoid(op.alpha * a) * (b.clamp(-op.limit, op.limit) + op.glu_linear_offset)


def _grouped(op, own, x, extras, recipe):
    def of(kind, group):
        return own[kind][group] if kind in own else own[f"{kind}{group}"]

    sizes = next(extras).tolist()
    y = torch.cat([_product(part, of("weight", group), recipe) for group, part in enumerate(x.split(sizes))])
    if not op.has_bias:
        return y
    bias = torch.cat([of("bias", group).expand(size, -1) for group, size in enumerate(sizes)])
    return y + (bias * next(extras)[:, None] if op.scale_bias else bias)


def _quick_gelu(x):
    return x * torch.sigmoid(1.702 * x)


def _squared_relu(x):
    return x.relu().square()


_gelu = functools.partial(F.gelu, approximate="tanh")
ACTIVATIONS = {nn.GELU: _gelu, nn.QGELU: _quick_gelu, nn.ReLU: F.relu, nn.SReLU: _squared_relu, nn.SiLU: F.silu}
GATES = {nn.GEGLU: _gelu, nn.QGEGLU: _quick_gelu, nn.ReGLU: F.relu, nn.SReGLU: _squared_relu, nn.GLU: torch.sigmoid}


def _applied(op, own, x, extras, recipe):
    if type(op) in ACTIVATIONS:
        return ACTIVATIONS[type(op)](x)
    if type(op) in GATES:
        gate, linear = x.chunk(2, -1)
        return GATES[type(op)](gate) * linear
    match op:
        case nn.GroupedLinear():
            return _grouped(op, own, x, extras, recipe)
        case nn.BasicLinear():
            return _product(x.flatten(0, -2), own["weight"], recipe).unflatten(0, x.shape[:-1])
        case nn.Bias():
            return x + own["bias"]
        case nn.LayerNorm():
            return F.layer_norm(x, op.normalized_shape, own["weight"] + op.zero_centered_gamma, own["bias"], op.eps)
        case nn.RMSNorm():
            return F.rms_norm(x, op.normalized_shape, own["weight"] + op.zero_centered_gamma, op.eps)
        case nn.L2Normalization():
            return x / (x.square().sum(-1, keepdim=True) + op.eps).sqrt()
        case nn.ScaledSReLU():
            return (_squared_relu(x) * next(extras)[..., None]).view(x.shape)
        case nn.Reshape():
            return x.reshape(op.shape)
        case nn.Dropout():  # The test leaves the mask on the module.
            return x * op.mask.cpu() / (1 - op.dropout_probability)
        case nn.SwiGLU() | nn.ClampedSwiGLU():
            return _gated(op, x)
        case nn.ScaledSwiGLU() | nn.ScaledClampedQGeGLU():
            return _gated(op, x) * next(extras)[..., None]
        case nn.AddExtraInput():
            return x + next(extras)
        case nn.ConstantScale():
            return x * op.scale
        case nn.Quantize() | nn.Identity():
            return x
    return op(x)


def _wide(x):
    return x.detach().cpu().double().requires_grad_() if x.is_floating_point() else x.cpu()


def reference(module, inputs, dy, recipe=None):
    """The output, and the gradients of the float inputs and of the parameters. With `recipe`, products quantise."""
    leaves = [op for op in module.modules() if not list(op.children())]
    owns = [{name: _wide(each) for name, each in op.named_parameters()} for op in leaves]
    wide = [_wide(each) for each in inputs]
    x, extras = wide[0], iter(wide[1:])
    for op, own in zip(leaves, owns):
        x = _applied(op, own, x, extras, recipe)
    sources = [each for each in itertools.chain(wide, *(own.values() for own in owns)) if each.requires_grad]
    return [x.detach(), *torch.autograd.grad(x, sources, dy.cpu().double(), materialize_grads=True)]


def one_by_one(module):
    """A function that calls each basic operation by itself, so that nothing fuses."""

    def call(x, *extras):
        for op in (op for op in module.modules() if not list(op.children())):
            x, extras = op(x, *extras[: op.num_extra_inputs]), extras[op.num_extra_inputs :]
        return x

    return call


def trained(module, inputs, dy, recipe=None, call=None):
    """What `reference` gives, from the module itself."""
    inputs = [each.detach().requires_grad_(each.is_floating_point()) for each in inputs]
    with under(recipe):
        y = (call or module)(*inputs)
    sources = [each for each in (*inputs, *module.parameters()) if each.requires_grad]
    return [y.detach(), *torch.autograd.grad(y, sources, dy.to(y.dtype))]


def expect_near(actual, expected, bound):
    """Bounds the relative error of each whole tensor."""
    for place, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        assert ours.shape == theirs.shape, f"tensor {place}"
        error, size = (ours.double().cpu() - theirs.double().cpu()).norm(), theirs.double().norm().cpu()
        assert error <= bound * size, f"tensor {place} is off by {error / size:.3g}"


def expect_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
