"""Pretrained models, which are downloaded, and the examples that use them."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from frontend.dynamo.against_eager import compiled, on_kernel_backends
from transformers import AutoModelForCausalLM, AutoTokenizer, CompileConfig

import fusion

pytestmark = pytest.mark.long

ROOT = Path(__file__).resolve().parents[2]
PROMPT = "The capital of France is"


def load(name, device):
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(device)
    return tokenizer, model, tokenizer(PROMPT, return_tensors="pt").to(device)


@on_kernel_backends
@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_greedy_tokens_are_eagers(backend, name):
    torch.compiler.reset()
    _, model, prompt = load(name, backend.device)
    settings = {"do_sample": False, "min_new_tokens": 16, "max_new_tokens": 16}
    settings |= {"output_logits": True, "return_dict_in_generate": True}
    expected = model.generate(**prompt, **settings)
    model.forward, before = compiled(backend, model.forward), fusion.stats()
    actual, after = model.generate(**prompt, **settings), fusion.stats()

    assert actual.sequences.tolist() == expected.sequences.tolist()
    torch.testing.assert_close(actual.logits, expected.logits, rtol=1e-4, atol=1e-3)
    assert after.compiled + after.disk_hits > before.compiled + before.disk_hits
    assert after.memory_hits - before.memory_hits > 16 * model.config.num_hidden_layers


@on_kernel_backends
@pytest.mark.parametrize("name", ["EleutherAI/pythia-14m", "HuggingFaceTB/SmolLM2-135M-Instruct"])
@pytest.mark.filterwarnings("error:fusion runs a graph without CUDA graphs")
def test_generate_with_a_static_cache_gives_eagers_greedy_tokens(backend, name):
    torch.compiler.reset()
    _, model, prompt = load(name, backend.device)
    settings = {"do_sample": False, "min_new_tokens": 16, "max_new_tokens": 16}
    expected = model.generate(**prompt, **settings)
    options = {"backend": backend.name, "strict": True, "cuda_graphs": backend.device == "cuda"}
    config, before = CompileConfig(backend="fusion", fullgraph=True, mode=None, options=options), fusion.stats()
    config._compile_all_devices = True
    for _ in range(2):  # The second call must not see the first one's cache.
        actual = model.generate(**prompt, **settings, cache_implementation="static", compile_config=config)
        assert actual.tolist() == expected.tolist()
    after = fusion.stats()
    assert after.compiled + after.disk_hits > before.compiled + before.disk_hits


def run(example, *arguments):
    command = [sys.executable, "-m", f"examples.{example}", *map(str, arguments)]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "fusion could not" not in done.stderr and "without CUDA graphs" not in done.stderr
    return done.stdout


def test_the_examples_tune_a_model_and_generate_from_its_folder(tmp_path):
    losses = [float(each) for each in re.findall(r"loss (\S+)", run("finetune", "--steps", 6, "--output", tmp_path))]
    assert len(losses) == 6 and losses[-1] < 0.8 * losses[0]

    tokenizer, model, prompt = load(tmp_path, "cpu")
    expected = model.generate(**prompt, do_sample=False, max_new_tokens=8)
    text = run("generate", "--model", tmp_path, "--prompt", PROMPT, "--tokens", 8, "--dtype", "float32")
    assert text.endswith(f"{tokenizer.decode(expected[0])}\n")


@pytest.mark.parametrize("way", [(), ("--generate",)], ids=["loop", "generate"])
def test_the_example_generates_with_random_int8_weights(way):
    *rates, _, tokens = run("generate", "--random", "--int8", "--prompt", "abc", "--tokens", 8, *way).splitlines()
    assert len(rates) == 2 and all(each.endswith("tokens a second") for each in rates)
    assert tokens.startswith("[97, 98, 99, ") and tokens.count(",") == 10
