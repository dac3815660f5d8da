import copy

import pytest
import torch
from models import llama
from torch.utils.checkpoint import checkpoint
from transformers import StaticCache

import fusion  # noqa: F401 - it registers the back end

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="it needs a GPU")


@pytest.fixture
def replays(monkeypatch):
    """A list that grows at each replay of a CUDA graph."""
    seen, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda self: seen.append(None) or replay(self))
    return seen


def recorded(function):
    return torch.compile(function, backend="fusion", options={"cuda_graphs": True, "strict": True})


def test_training_replays_both_passes(replays):
    model, batch = llama()
    model, batch = model.cuda(), {name: x.cuda() for name, x in batch.items()}
    eager, function = copy.deepcopy(model), recorded(model)
    for _ in range(5):
        before, losses = len(replays), []
        for module, call in ((model, function), (eager, eager)):
            module.zero_grad()
            loss = call(**batch).loss
            loss.backward()
            torch.optim.SGD(module.parameters(), lr=0.1).step()
            losses.append(loss.item())
        assert losses[0] == pytest.approx(losses[1], rel=1e-4)
    assert len(replays) - before == 2


def test_reduce_overhead_follows_new_inputs_and_new_sizes(replays):
    function = torch.compile(lambda x: x.softmax(-1) * 2, backend="fusion", mode="reduce-overhead")
    for rows in (4, 4, 4, 9, 9, 9, 17, 17, 17, 9):
        x = torch.randn(rows, 33, device="cuda")
        torch.testing.assert_close(function(x), x.softmax(-1) * 2)
    assert len(replays) >= 4


def test_each_replay_draws_a_new_mask_and_both_passes_share_it(replays):
    function, masks = recorded(lambda x: torch.nn.functional.dropout(x, 0.5)), []
    for _ in range(5):
        x = torch.ones(4096, device="cuda", requires_grad=True)
        y = function(x)
        y.sum().backward()
        assert x.grad.equal(y)
        masks.append(tuple(y.tolist()))
    assert replays
    assert len(set(masks)) == 5


@torch.no_grad()
def test_decoding_updates_a_static_cache(replays):
    model = llama()[0].cuda().eval()
    tokens, logits = torch.randint(3, 200, (2, 14), device="cuda"), []
    for function in (model, recorded(model)):
        cache = StaticCache(config=model.config, max_cache_len=32)
        model(tokens[:, :8], past_key_values=cache)
        steps = (function(tokens[:, [n]], past_key_values=cache).logits.clone() for n in range(8, 14))
        logits.append(torch.cat(list(steps)))
    torch.testing.assert_close(*logits, rtol=1e-4, atol=1e-5)
    assert len(replays) >= 4


def test_a_graph_that_cannot_be_recorded_says_so_and_runs(replays):
    function = recorded(lambda x, scale: x * scale)
    x = torch.randn(8, device="cuda")
    with pytest.warns(RuntimeWarning, match="without CUDA graphs.* is on cpu"):
        function(x, torch.tensor(1.0))
    for scale in (2.0, 3.0, 4.0):
        assert function(x, torch.tensor(scale)).equal(x * scale)
    assert not replays


def test_a_checkpoint_around_a_recorded_function_leaves_it_unrecorded():
    def function(x):
        return x.sigmoid().log_softmax(-1)

    ours = recorded(function)
    with pytest.warns(RuntimeWarning, match="takes its saved tensors"):
        for step in range(6):
            x = torch.randn(5, 7, device="cuda", requires_grad=True)
            y = checkpoint(ours, x, use_reentrant=False) if 2 <= step < 5 else ours(x)
            torch.testing.assert_close(*(torch.autograd.grad(each.sum(), x) for each in (y, function(x))))
