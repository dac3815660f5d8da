"""The decoding benchmark's floors, its check of the logits, and how its processes share a GPU."""

import threading

import pytest
import torch

from benchmarks.decoding import is_accurate
from benchmarks.decoding_cases import CASES
from benchmarks.sharing import Memory
from benchmarks.workloads.decoding import Decoding

KINDS = ("1b-batch8", "8b-int8", "8b-fp8", "8b-int4", "experts")


@pytest.mark.parametrize("name", KINDS)
def test_the_floor_counts_the_weights_that_are_read_and_the_live_cache(name):
    case = CASES[name].shrunk()
    workload = Decoding(case, "cpu")
    matrices = [each for each in workload.model.named_parameters() if each[1].dim() > 1]
    weights = sum((x[: case.sizes.chosen_experts] if ".experts." in key else x).nbytes for key, x in matrices)
    cache = sum(2 * layer.keys[:, :, : case.live].nbytes for layer in workload.cache.layers)
    assert case.floor_bytes == weights + cache


@pytest.mark.parametrize("name", KINDS)
def test_the_check_accepts_eager_and_refuses_a_step_at_another_position(name):
    torch.manual_seed(0)
    workload = Decoding(CASES[name].shrunk(), "cpu")

    def late(tokens):
        for layer in workload.cache.layers:
            layer.cumulative_length.add_(1)
        return workload.function(tokens)

    errors = workload.errors(workload.function)
    assert is_accurate(errors) and 0 < errors["eager_error"] < 0.02
    assert not is_accurate(workload.errors(late))


def test_a_job_waits_for_memory_and_a_smaller_one_passes_it():
    memory, order = Memory(10, {"first": 6, "too large": 50, "small": 4}), []

    def run(job):
        with memory.reserved(job):
            order.append(job)

    waiting = threading.Thread(target=run, args=("too large",))
    waiting.start()
    with memory.reserved("first"):
        run("small")
        order.append("first")
    waiting.join()
    assert order == ["small", "first", "too large"]
