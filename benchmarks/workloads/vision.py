"""Training steps of image models, in BF16."""

import torch
import torch.nn.functional as F
import transformers
from torch import nn
from transformers import ConvNextForImageClassification, ResNetForImageClassification, ViTForImageClassification
from transformers.modeling_outputs import CausalLMOutput

from benchmarks.workloads.base import Training, build
from benchmarks.workloads.language import SMALL


class _OnImages(Training):
    def __init__(self, model, device, small, layout=torch.channels_last):
        count, side = (4, 32) if small else (128, 224)
        images = torch.randn(count, 3, side, side, dtype=torch.bfloat16, device=device).to(memory_format=layout)
        batch = {"pixel_values": images, "labels": torch.randint(1000, (count,), device=device)}
        super().__init__(model.to(memory_format=layout), batch)


class ViT(_OnImages):
    def __init__(self, device, small):
        config = transformers.ViTConfig(num_labels=1000, **SMALL | {"image_size": 32} if small else {})
        super().__init__(build(ViTForImageClassification, config, device), device, small, torch.contiguous_format)


class ResNet(_OnImages):
    """ResNet-50, channels last."""

    def __init__(self, device, small):
        config = transformers.ResNetConfig(num_labels=1000, **{"depths": [1], "hidden_sizes": [32]} if small else {})
        model = build(ResNetForImageClassification, config, device)
        for name, weight in model.named_parameters():
            if name.endswith("layer.2.normalization.weight"):  # With full-size branches, BF16's gradients are noise.
                nn.init.constant_(weight, 0.05)
        super().__init__(model, device, small)


class ConvNeXt(_OnImages):
    """ConvNeXt-T, channels last."""

    def __init__(self, device, small):
        few = {"num_stages": 1, "depths": [1], "hidden_sizes": [32]}
        config = transformers.ConvNextConfig(num_labels=1000, layer_scale_init_value=0.1, **few if small else {})
        super().__init__(build(ConvNextForImageClassification, config, device), device, small)


def _rotated(x, rotations):
    pairs = torch.view_as_complex(x.float().unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs * rotations[:, None]).flatten(-2).to(x.dtype)


class _Block(nn.Module):
    """Attention and an MLP, each shifted, scaled and gated by the condition (adaLN)."""

    def __init__(self, width, head_dim):
        super().__init__()
        self.modulation = nn.Linear(width, 6 * width)
        self.qkv, self.projection = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.query_norm, self.key_norm = nn.RMSNorm(head_dim, 1e-6), nn.RMSNorm(head_dim, 1e-6)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU("tanh"), nn.Linear(4 * width, width))

    def forward(self, x, condition, rotations):
        modulations = self.modulation(F.silu(condition))[:, None].chunk(6, -1)
        shift, scale, gate = modulations[:3]
        qkv = self.qkv(F.layer_norm(x, x.shape[-1:]) * (1 + scale) + shift)
        q, k, v = qkv.unflatten(-1, (3, -1, 2 * rotations.shape[-1])).unbind(2)
        q, k = _rotated(self.query_norm(q), rotations), _rotated(self.key_norm(k), rotations)
        attended = F.scaled_dot_product_attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2))
        x = x + gate * self.projection(attended.transpose(1, 2).flatten(2))
        shift, scale, gate = modulations[3:]
        return x + gate * self.mlp(F.layer_norm(x, x.shape[-1:]) * (1 + scale) + shift)


class _DiffusionTransformer(nn.Module):
    def __init__(self, sizes):
        super().__init__()
        layers, width, head_dim, channels = sizes
        self.embedding, self.head = nn.Linear(channels, width), nn.Linear(width, channels)
        self.blocks = nn.ModuleList(_Block(width, head_dim) for _ in range(layers))

    def forward(self, patches, condition, rotations, noise):
        x = self.embedding(patches)
        for block in self.blocks:
            x = block(x, condition, rotations)
        return CausalLMOutput(loss=F.mse_loss(self.head(F.layer_norm(x, x.shape[-1:])).float(), noise.float()))


class Diffusion(Training):
    """A diffusion transformer with adaLN, QK norm and RoPE in complex numbers."""

    def __init__(self, device, small):
        sizes, count, length = ((1, 64, 32, 8), 2, 16) if small else ((4, 1536, 128, 64), 16, 1024)
        _, width, head_dim, channels = sizes
        shapes = {"patches": (count, length, channels), "condition": (count, width), "noise": (count, length, channels)}
        batch = {name: torch.randn(shape, dtype=torch.bfloat16, device=device) for name, shape in shapes.items()}
        batch["rotations"] = torch.exp(1j * torch.randn(length, head_dim // 2, device=device))
        super().__init__(build(_DiffusionTransformer, sizes, device), batch)
