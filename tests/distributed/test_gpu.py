"""The same programs on one GPU: two ranks share it over gloo, and one rank has it over NCCL."""

import functools

import pytest
import torch
from distributed import test_attention, test_compile, test_semantics
from distributed.programs import CASES, check_case, sending_to_itself
from support import is_present

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(params=[(2, "gloo"), (1, "nccl")], ids=["two over gloo", "one over NCCL"])
def run(request, group):
    return functools.partial(group(*request.param).run, sending_to_itself)


@pytest.mark.parametrize("shards", ["even", "uneven"])
@pytest.mark.parametrize("name", CASES)
def test_block(run, name, shards):
    run(check_case, name, shards == "even", "cuda", "cuda")


@pytest.mark.parametrize("case", test_attention.KERNEL_CASES)
@pytest.mark.parametrize("runs_on", ["cuda", "aten"])
def test_attention_by_keys_and_by_queries(group, case, runs_on):
    group(2).run(test_attention.both_passes, *case, runs_on, "cuda")


def test_attention_by_keys_with_a_bias_and_a_mask(group):
    for backend in ("cuda", "aten"):
        group(2).run(test_attention.with_a_bias_and_a_mask, torch.bfloat16, "....", "..x.", "...x", backend, "cuda")


@pytest.mark.parametrize("name", ["sequence-parallel attention", "cross-entropy"])
def test_a_lone_rank_sends_nothing(group, name):
    group(1, "nccl").run(check_case, name, True, "cuda", "cuda", False)


@pytest.mark.skipif(not is_present("nvfuser"), reason="needs nvfuser_direct")
@pytest.mark.parametrize("name", ["tensor-parallel MLP", "sequence-parallel MLP"])
def test_block_in_nvfuser(run, name):
    run(check_case, name, True, "nvfuser", "cuda")


@pytest.mark.parametrize(
    "case",
    [
        test_semantics.every_type_travels,
        test_semantics.reductions_keep_special_values,
        test_semantics.pieces_of_a_matmul_join_up,
        test_semantics.sizes_may_change_between_calls,
        test_semantics.dropout_is_that_of_the_first_rank_on_one_device,
    ],
)
def test_meaning(run, case):
    run(case, "cuda", "cuda")


def test_a_tensor_moves_between_meshes(group):
    assert group(2).run(test_semantics.between_meshes, [0], [1], "cuda") == [["send_recv"]] * 2


@pytest.mark.parametrize("parallelize", test_compile.PARALLELISMS)
def test_a_compiled_training_step(group, parallelize):
    group(1, "nccl").run(test_compile.train_step, parallelize, "cuda")
