"""The models that `benchmarks.models` runs. They have real widths, few layers and random weights."""

from benchmarks.workloads import language, recipes, serving, vision

LANGUAGE_MODELS = {
    "llama": language.Llama,
    "gpt2": language.GPT2,
    "bert": language.Bert,
    "qwen": language.Qwen,
    "lora": recipes.LoRA,
    "experts": language.Experts,
}
"""The training steps whose geometric mean is the headline."""
_FOR_GPUS = LANGUAGE_MODELS | {
    "adamw": recipes.AdamW,
    "float8-rowwise": recipes.RowwiseFloat8,
    "float8-tensorwise": recipes.TensorwiseFloat8,
    "diffusion": vision.Diffusion,
    "resnet": vision.ResNet,
    "convnext": vision.ConvNeXt,
    "vit": vision.ViT,
    "whisper": serving.Whisper,
    "prefill": serving.Prefill,
    "triton": serving.UserKernel,
}
_FOR_CPUS = {"distilgpt2-inference": serving.DistilGPT2, "distilgpt2-training": language.DistilGPT2}
WORKLOADS = _FOR_GPUS | _FOR_CPUS
DEFAULTS = {"cuda": list(_FOR_GPUS), "cpu": list(_FOR_CPUS)}
