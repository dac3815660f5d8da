"""Small configurations of `transformers` models, each with a batch that gives it a loss."""

import torch
import transformers

VOCABULARY = 203
_TOKENS = {"vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": 2}
_ENCODER = {"hidden_size": 48, "num_attention_heads": 3, "intermediate_size": 80}
_DECODER = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2}
_NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}


def text(batch=3, length=19):
    tokens = torch.randint(3, VOCABULARY, (batch, length))
    mask = torch.ones_like(tokens)
    mask[0, -4:] = 0
    return {"input_ids": tokens, "attention_mask": mask, "labels": tokens.masked_fill(mask == 0, -100)}


def images():
    return {"pixel_values": torch.randn(4, 3, 32, 32), "labels": torch.tensor([1, 0, 4, 2])}


def gpt2(layers=2):
    no_dropout = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    config = transformers.GPT2Config(n_embd=48, n_head=3, n_layer=layers, n_positions=2048, **_TOKENS, **no_dropout)
    return transformers.GPT2LMHeadModel(config), text()


def llama(layers=2):
    config = transformers.LlamaConfig(num_hidden_layers=layers, **_DECODER, **_TOKENS)
    return transformers.LlamaForCausalLM(config), text()


def bert(layers=2):
    config = transformers.BertConfig(num_hidden_layers=layers, vocab_size=VOCABULARY, **_ENCODER, **_NO_DROPOUT)
    return transformers.BertForMaskedLM(config), text()


def t5(layers=2):
    sizes = {"d_model": 48, "d_kv": 16, "d_ff": 80, "num_heads": 3, "num_layers": layers, "vocab_size": VOCABULARY}
    config = transformers.T5Config(dropout_rate=0.0, decoder_start_token_id=0, **sizes)
    return transformers.T5ForConditionalGeneration(config), text() | {"labels": text(length=11)["labels"]}


def vit(layers=2):
    sizes = {"image_size": 32, "patch_size": 8, "num_labels": 5, "num_hidden_layers": layers}
    return transformers.ViTForImageClassification(transformers.ViTConfig(**sizes, **_ENCODER, **_NO_DROPOUT)), images()


def gemma3(layers=2):
    kinds = ["sliding_attention", "full_attention"] * layers
    sizes = {"head_dim": 16, "query_pre_attn_scalar": 16, "sliding_window": 6, "layer_types": kinds[:layers]}
    config = transformers.Gemma3TextConfig(num_hidden_layers=layers, **_DECODER, **sizes, **_TOKENS)
    return transformers.Gemma3ForCausalLM(config), text()


def gpt_oss(layers=2):
    sizes = {"head_dim": 16, "sliding_window": 6, "num_local_experts": 2, "num_experts_per_tok": 2}
    config = transformers.GptOssConfig(num_hidden_layers=layers, **_DECODER, **sizes, **_TOKENS)
    return transformers.GptOssForCausalLM(config), text()


def resnet(layers=2):
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[1, layers], num_labels=5)
    return transformers.ResNetForImageClassification(config), images()


MODELS = {build.__name__: build for build in (gpt2, llama, bert, t5, vit, resnet)}
TRANSFORMERS = {build.__name__: build for build in (gpt2, llama, bert, t5, vit, gemma3, gpt_oss)}
