"""Tiny, randomly initialised models of many architectures, each with a batch.

The libraries are imported by the function that needs them, as only `make test-long` installs timm and diffusers.
"""

import functools

import pytest
import torch
import transformers
from models import TRANSFORMERS, VOCABULARY, images, text

_TOKENS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2}
_DECODER = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1, **_HEADS, **_TOKENS}
_ENCODER = {"hidden_size": 48, "intermediate_size": 80, "num_attention_heads": 3, "num_hidden_layers": 1}
_BOTH_SIDES = {"layers": 1, "attention_heads": 2, "ffn_dim": 64}
_SEQ2SEQ = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in _BOTH_SIDES.items()}

ZOO = {name: functools.partial(build, layers=1) for name, build in TRANSFORMERS.items()}
"""For each name, a function that gives a model and the keyword arguments to call it with."""


def in_zoo(build):
    ZOO[build.__name__] = build
    return build


def _causal(kind, **settings):
    return transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind, **settings)), text()


# Experts


@in_zoo
def mixtral():
    return _causal("mixtral", num_local_experts=4, num_experts_per_tok=2, output_router_logits=True, **_DECODER)


@in_zoo
def qwen3_moe():
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "norm_topk_prob": True}
    return _causal("qwen3_moe", head_dim=16, **experts, **_DECODER)


@in_zoo
def deepseek_v3():
    latent = {"q_lora_rank": 32, "kv_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 16, "v_head_dim": 16}
    experts = {"n_routed_experts": 8, "num_experts_per_tok": 2, "n_group": 2, "topk_group": 1}
    sizes = _DECODER | {"num_key_value_heads": 4, "moe_intermediate_size": 32}
    return _causal("deepseek_v3", first_k_dense_replace=0, **latent, **experts, **sizes)


# State-space and other recurrent models


@in_zoo
def mamba():
    model, _ = _causal("mamba", hidden_size=32, state_size=4, num_hidden_layers=1, **_TOKENS)
    return model, text(length=7)


@in_zoo
def mamba2():
    sizes = {"hidden_size": 32, "state_size": 8, "num_heads": 4, "head_dim": 16, "n_groups": 1, "chunk_size": 8}
    return _causal("mamba2", num_hidden_layers=1, **sizes, **_TOKENS)


@in_zoo
def qwen3_next():
    linear = {f"linear_{name}": size for name, size in {"key_head_dim": 8, "value_head_dim": 8}.items()}
    linear |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
    layers = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"], "mlp_only_layers": [0, 1]}
    return _causal("qwen3_next", head_dim=16, **linear, **(_DECODER | layers))


# Speech


@in_zoo
def whisper():
    sizes = {"d_model": 32, "num_mel_bins": 8, "max_source_positions": 12, "max_target_positions": 16}
    config = transformers.WhisperConfig(decoder_start_token_id=1, **sizes, **_SEQ2SEQ, **_TOKENS)
    batch = {"input_features": torch.randn(3, 8, 24), "labels": text(length=9)["labels"]}
    return transformers.WhisperForConditionalGeneration(config), batch


@in_zoo
def wav2vec2():
    front = {"conv_dim": (16, 16), "conv_stride": (4, 2), "conv_kernel": (8, 3), "num_conv_pos_embeddings": 8}
    front |= {"num_conv_pos_embedding_groups": 2, "mask_time_prob": 0.0}
    config = transformers.Wav2Vec2Config(layerdrop=0.0, num_labels=5, **front, **_ENCODER)
    mask = torch.ones(3, 200, dtype=torch.int64)
    mask[0, -50:] = 0
    batch = {"input_values": torch.randn(3, 200), "attention_mask": mask, "labels": torch.tensor([1, 4, 0])}
    return transformers.Wav2Vec2ForSequenceClassification(config), batch


# Detection and segmentation


def _backbone():
    sizes = {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [1, 1]}
    return transformers.ResNetConfig(out_features=["stage1", "stage2"], **sizes)


@in_zoo
def detr():
    config = transformers.DetrConfig(backbone_config=_backbone(), d_model=32, num_queries=5, num_labels=3, **_SEQ2SEQ)
    return transformers.DetrForObjectDetection(config), {"pixel_values": torch.randn(2, 3, 32, 40)}


@in_zoo
def deformable_detr():
    sizes = {"d_model": 64, "num_queries": 5, "num_labels": 3, "num_feature_levels": 2}
    config = transformers.DeformableDetrConfig(backbone_config=_backbone(), **sizes, **_SEQ2SEQ | {"decoder_layers": 2})
    return transformers.DeformableDetrForObjectDetection(config), {"pixel_values": torch.randn(2, 3, 32, 40)}


@in_zoo
def yolos():
    sizes = {"image_size": [32, 32], "patch_size": 8, "num_detection_tokens": 5, "num_labels": 3}
    model = transformers.YolosForObjectDetection(transformers.YolosConfig(**sizes, **_ENCODER))
    # The position embeddings start as zeros, whose layer norm magnifies a few roundings beyond all other gradients.
    torch.nn.init.normal_(model.vit.embeddings.position_embeddings)
    return model, {"pixel_values": torch.randn(2, 3, 40, 48)}


@in_zoo
def segformer():
    stages = {"depths": [1, 1], "sr_ratios": [2, 1], "hidden_sizes": [16, 32], "patch_sizes": [7, 3], "strides": [4, 2]}
    stages |= {"num_attention_heads": [1, 2], "mlp_ratios": [2, 2]}
    config = transformers.SegformerConfig(num_encoder_blocks=2, decoder_hidden_size=16, num_labels=4, **stages)
    batch = {"pixel_values": torch.randn(2, 3, 32, 32), "labels": torch.randint(4, (2, 32, 32))}
    return transformers.SegformerForSemanticSegmentation(config), batch


# Text and images


@in_zoo
def clip():
    vision = {"image_size": 32, "patch_size": 8, **_ENCODER}
    config = transformers.CLIPConfig(text_config=_ENCODER | _TOKENS, vision_config=vision, projection_dim=16)
    batch = {"input_ids": text(4)["input_ids"], "pixel_values": images()["pixel_values"], "return_loss": True}
    return transformers.CLIPModel(config), batch


# timm


def _timm(name, **settings):
    model = pytest.importorskip("timm").create_model(name, num_classes=5, **settings)
    return model, {"x": torch.randn(4, 3, 32, 32)}


@in_zoo
def convnext_v2():
    return _timm("convnextv2_atto", depths=(1, 1, 1, 1), dims=(16, 16, 32, 32), patch_size=2)


@in_zoo
def efficientnet():
    model, _ = _timm("test_efficientnet")
    return model, {"x": torch.randn(4, 3, 96, 96)}  # Its last batch norm needs more than a pixel.


@in_zoo
def nfnet():
    return _timm("test_nfnet")


@in_zoo
def swin():
    sizes = {"patch_size": 2, "window_size": 4, "embed_dim": 16, "depths": (2, 1), "num_heads": (2, 4)}
    return _timm("swin_tiny_patch4_window7_224", img_size=32, **sizes)


@in_zoo
def eva02():
    return _timm("eva02_tiny_patch14_224", img_size=32, patch_size=8, embed_dim=48, depth=1, num_heads=3)


# diffusers


def _diffusers(name, **settings):
    return getattr(pytest.importorskip("diffusers"), name)(**settings)


@in_zoo
def unet():
    blocks = {"down_block_types": ("DownBlock2D",) * 2, "up_block_types": ("UpBlock2D",) * 2, "layers_per_block": 1}
    sizes = {"block_out_channels": (16, 32), "norm_num_groups": 4, "cross_attention_dim": 16, "attention_head_dim": 2}
    model = _diffusers("UNet2DConditionModel", **blocks, **sizes)
    batch = {"sample": torch.randn(2, 4, 8, 8), "encoder_hidden_states": torch.randn(2, 5, 16)}
    return model, batch | {"timestep": torch.tensor([3, 40])}


@in_zoo
def vae():
    blocks = {"down_block_types": ("DownEncoderBlock2D",) * 2, "up_block_types": ("UpDecoderBlock2D",) * 2}
    model = _diffusers("AutoencoderKL", block_out_channels=(16, 16), norm_num_groups=4, **blocks)
    return model, {"sample": torch.randn(2, 3, 16, 16)}


@in_zoo
def dit():
    sizes = {"num_attention_heads": 2, "attention_head_dim": 16, "sample_size": 8, "num_embeds_ada_norm": 10}
    batch = {"hidden_states": torch.randn(2, 4, 8, 8), "timestep": torch.tensor([3, 40])}
    return _diffusers("DiTTransformer2DModel", num_layers=1, **sizes), batch | {"class_labels": torch.tensor([7, 2])}


@in_zoo
def flux():
    sizes = {"num_attention_heads": 2, "attention_head_dim": 16, "axes_dims_rope": (4, 6, 6), "in_channels": 4}
    sizes |= {"joint_attention_dim": 16, "pooled_projection_dim": 16}
    batch = {"hidden_states": torch.randn(2, 16, 4), "encoder_hidden_states": torch.randn(2, 5, 16)}
    batch |= {"pooled_projections": torch.randn(2, 16), "timestep": torch.tensor([0.0625, 0.5])}
    batch |= {"img_ids": torch.randint(4, (16, 3)).float(), "txt_ids": torch.zeros(5, 3)}
    return _diffusers("FluxTransformer2DModel", num_layers=1, num_single_layers=1, **sizes), batch
