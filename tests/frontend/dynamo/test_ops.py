"""The ops of transformers and vision models, forward and backward, in generated kernels."""

import pytest
import torch
from compiled import check, compiled, fallbacks, table
from support import close, long

import fusion
from fusion.frontend.dynamo.ops import indexing

pytestmark = pytest.mark.parametrize("backend", ["cpu", "emulator", "cuda"], indirect=True)


def tensors(batch=2, rows=5, height=7, width=9):
    return {
        "x": torch.randn(rows, 8),
        "y": torch.randn(rows, 8),
        "w": torch.randn(8),
        "b": torch.randn(8),
        "narrow": torch.randn(rows, 8).bfloat16(),
        "narrow_w": torch.randn(8).bfloat16(),
        "chance": torch.rand(rows, 8),
        "mask": torch.rand(rows, 8) > 0.5,
        "labels": torch.tensor([-100, *torch.randint(8, (rows - 1,))]),
        "ids": torch.tensor([1, 0, 3, 1]),
        "grid": torch.randint(4, (3, 8)),
        "line": torch.randn(batch, 4, width),
        "image": torch.randn(batch, 4, height, width),
        "last": torch.randn(batch, 4, height, width).to(memory_format=torch.channels_last),
        "narrow_image": torch.randn(batch, 4, height, width).bfloat16().to(memory_format=torch.channels_last),
        "pixels": torch.randint(4, (batch, height, width)),
        "volume": torch.randn(batch, 3, 5, 4, 6),
        "scale": torch.rand(4) + 0.5,
        "shift": torch.randn(4),
    }


FAMILIES = {
    "norms": """
        F.layer_norm(x, (8,), w, b); F.layer_norm(narrow, (8,), narrow_w); F.rms_norm(x, (8,), w); F.normalize(x)
        F.group_norm(image, 2, scale, shift); F.instance_norm(image); F.batch_norm(last, None, None, scale, shift, True)
        F.batch_norm(narrow_image, None, None, scale.detach(), shift, True)
        F.batch_norm(image, shift.detach(), scale.detach(), scale)
        F.batch_norm(line, mean := shift.detach() * 2, var := scale.detach() * 2, training=True), mean, var
    """,
    "activations": """
        F.gelu(x); F.gelu(narrow, approximate="tanh"); F.silu(last); F.mish(x); F.elu(x); F.leaky_relu(x); F.relu6(x)
        F.hardswish(x); F.softplus(x); F.glu(x); F.prelu(image, scale); x.relu()
    """,
    "losses": """
        last.log_softmax(1); narrow.softmax(-1, dtype=torch.float32); x.logsumexp(0)
        F.cross_entropy(x, labels); F.cross_entropy(x, labels, w.detach().abs(), label_smoothing=0.1)
        F.cross_entropy(narrow, labels, reduction="none"); F.cross_entropy(image, pixels)
        F.mse_loss(x, y); F.smooth_l1_loss(x, y); F.binary_cross_entropy_with_logits(x, chance)
    """,
    "reductions": """
        x.max(1); x.amin(0); x.var(1); torch.std_mean(x, 0); x.norm(); x.norm(3, 0); x.norm(inf, 1)
        x.cumsum(0); narrow.cumsum(1); x.cummax(1); x.detach().cumprod(1)
    """,
    "indexing": """
        F.embedding(grid, x, padding_idx=1); x.gather(0, grid); x.scatter_add(0, grid, y[:3]); x[ids - 2]
        image[:, ids, :, ids]; x.index_put((ids,), w, accumulate=True); x.index_add(0, ids, y[:4], alpha=2)
        x.index_copy(0, ids[:3], y[:3]); x.index_fill(1, ids, 2.0); x.scatter(1, ids[:, None], 2.0)
        x.masked_scatter(mask, y); aten.index_put(x, [None, mask[0]], w[0].detach())
    """,
    "movement": """
        torch.cat([last, last * 2], 1); torch.stack([x, narrow], -1); [part * 2 for part in x.split(3, 1)]
        x[1::2, -5::3] * 2; x.roll((1, -2), (0, 1)); last.flip(1, -1); x.repeat(2, 1, 3); x.repeat_interleave(2, 0)
        x.tril(-1); x.masked_fill(mask, -inf); F.pixel_shuffle(image, 2); F.pad(last, (1, 2, -1, 3), value=2.0)
        F.pad(image, (1, 2, 3, 0), "reflect"); F.pad(line, (1, 2), "circular"); aten.replication_pad1d(line, (3, -2))
        aten.replication_pad2d(image, (1, 2, 3, 0))
    """,
    "pooling": """
        F.max_pool2d(narrow_image, 3, 2, 1); F.max_pool2d(image, 2, ceil_mode=True, return_indices=True)
        F.max_pool2d(image[0], (2, 3), (1, 2), (1, 0), (2, 1)); F.max_pool3d(volume, 2); F.avg_pool1d(line, 2)
        F.avg_pool2d(image, 3, 2, 1, ceil_mode=True, count_include_pad=False); F.avg_pool2d(last, 2, 2, 0, True)
        F.avg_pool3d(volume, (1, 2, 3), divisor_override=5)
    """,
    "adaptive pooling": """
        F.adaptive_avg_pool2d(last, 1); F.adaptive_avg_pool2d(narrow_image, (3, 4)); F.adaptive_avg_pool1d(line, 3)
        F.adaptive_avg_pool2d(image, (10, 2)); F.adaptive_avg_pool3d(volume, (2, 3, 6))
        F.adaptive_avg_pool2d(image.repeat(1, 1, 3, 2), 2); F.adaptive_max_pool2d(last, (3, 4), True)
        F.adaptive_max_pool3d(volume, 1, True)
    """,
    "upsampling": """
        F.interpolate(last, scale_factor=2); F.interpolate(image, (10, 5), mode="nearest-exact")
        F.interpolate(image, scale_factor=2, mode="bilinear"); F.interpolate(line, 5, mode="linear", align_corners=True)
        F.interpolate(image.detach(), (9, 12), mode="bicubic")
    """,
}


@pytest.mark.parametrize("family", FAMILIES)
def test_values_and_gradients(backend, family):
    check(backend, table(FAMILIES[family]), tensors(), backward=True)


DYNAMIC = {
    "sizes as numbers": """
        x * x.shape[0]; x / x.shape[0] ** 0.5; torch.add(x, y, alpha=x.shape[0]); x.clamp(max=x.shape[0] - 5)
        torch.arange(2, x.shape[0] * 3, 2, device=device); x.new_full((2,), x.shape[0]); x.var(0); x.max(0)
    """,
    "movement": """
        x[1:-1:2] * 2; x[-1] * 2; x[x.shape[0] // 2 :] * 2; torch.cat([x, y[1:]]); x.flip(0); x.tril()
        F.pad(line, (x.shape[0], -1)); aten.replication_pad1d(line, (2, x.shape[0])); x[ids - 2]
    """,
    "layers": """
        F.group_norm(image, 2, scale, shift); F.cross_entropy(x, labels); F.max_pool2d(image, 3, 2, 1)
        F.adaptive_avg_pool2d(image, (3, 2)); F.adaptive_max_pool1d(line, 2)
    """,
}


@pytest.mark.parametrize("family", [long(name) if name == "layers" else name for name in DYNAMIC])
def test_dynamic_shapes(backend, family):
    inputs = tensors(3, 6, 7, 11), tensors(3, 10, 13, 17)
    check(backend, table(DYNAMIC[family]), *inputs, backward=True)


def test_pooling_breaks_ties_and_meets_nan_as_eager_does(backend):
    x = torch.randint(2, (1, 3, 6, 7)).float()
    x[0, 1] = -torch.inf
    x[0, 2, ::2, 1::2] = torch.nan
    cases = ["F.max_pool2d(x, 3, 2, 1, return_indices=True)", "F.adaptive_max_pool2d(x, (2, 3), True)"]
    check(backend, cases, {"x": x}, backward=True)


def test_foreach(backend):
    cases = """
        torch._foreach_add([x, narrow], w[0], alpha=2); torch._foreach_sub([x, narrow], [1.0, 2.0])
        torch._foreach_mul([x, ids, x[:0]], 2.5); torch._foreach_addcmul([x, w], [y, b], [y, w], 0.5)
        torch._foreach_addcdiv([x, w], [y, b], [chance, w], [0.5, 2]); torch._foreach_lerp([x, w], [y, b], 0.9)
        torch._foreach_pow(2.0, [x, w]); torch._foreach_maximum([x, w], 0.0); torch._foreach_norm([x, narrow], inf)
    """
    check(backend, table(cases), tensors())


@pytest.mark.parametrize(
    ("optimizer", "options"),
    [
        (torch.optim.Adam, {"foreach": True, "amsgrad": True}),
        (torch.optim.AdamW, {"foreach": False}),
        (torch.optim.SGD, {"foreach": True, "momentum": 0.9, "nesterov": True}),
    ],
)
def test_optimizer_steps_with_clipping(backend, optimizer, options):
    def train(wrap, dtype):
        torch.manual_seed(0)
        weights = [torch.randn(shape).to(backend.device, dtype).requires_grad_() for shape in ((3, 4), ())]
        stepper = optimizer(weights, lr=0.1, weight_decay=0.1, **options)

        @wrap
        def step():
            torch.nn.utils.clip_grad_norm_(weights, 1.0, foreach=options["foreach"])
            stepper.step()

        for _ in range(3):
            for weight in weights:
                weight.grad = torch.randn(weight.shape).to(weight)
            step()
        return torch.cat([weight.flatten() for weight in weights])

    with fallbacks() as found:
        actual = train(lambda step: compiled(step, backend, fullgraph=False), torch.float32)
    # Compiled, Adam takes 1 - 0.999 ** step in FP32, which cancels three digits.
    close(actual, train(lambda step: step, torch.float64), scale=4)
    assert not found


def test_random_ops_have_eagers_distributions(backend):
    def draw(x):
        return [
            torch.empty_like(x).uniform_(2, 3),
            torch.empty_like(x).exponential_(2),
            torch.empty_like(x).bernoulli_(0.3),
            torch.bernoulli(x),
            torch.rand_like(x, dtype=torch.bfloat16),
            torch.randn_like(x),
            torch.nn.functional.dropout(x, 0.3),
        ]

    x = torch.rand(50_000, device=backend.device)
    with fallbacks() as found:
        drawn = compiled(draw, backend)(x)
    assert not found
    assert drawn[4].max() < 1
    for actual, expected in zip(drawn, draw(x), strict=True):
        assert actual.dtype == expected.dtype
        torch.testing.assert_close(torch.std_mean(actual.float()), torch.std_mean(expected.float()), atol=0.03, rtol=0)


def test_what_a_row_refuses_runs_in_aten(backend):
    refusals = {
        "F.max_pool2d(image, 9, 1, 4, return_indices=True)": "aten.max_pool2d_with_indices.default",
        "mask.sign()": "aten.sign.default",
        "x[:0].index_select(0, ids[:0])": "aten.index_select.default",
    }
    check(backend, refusals, tensors(), falls_back=refusals.values())


def test_deterministic_mode_keeps_the_scatters_whose_order_cannot_matter(backend, monkeypatch):
    def update(x, ids):
        any_order = ids.scatter_add(0, ids, ids), x.scatter(0, ids, 2.0), x.index_add(0, ids[:1], x[:1])
        return x.index_put((ids,), x, accumulate=True), x.scatter(0, ids, x), *any_order

    monkeypatch.setattr(indexing, "is_deterministic", torch.are_deterministic_algorithms_enabled)
    x, ids = torch.randn(4, device=backend.device), torch.tensor([1, 0, 3, 1], device=backend.device)
    torch.testing.assert_close(compiled(update, backend)(x, ids), update(x, ids))
    left = [each.op for each in fusion.explain(update, x, ids, backend="cuda").fallbacks]
    assert left == ["aten.index_put.default", "aten.scatter.src"]
