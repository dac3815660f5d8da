"""`fusion.nn` on two ranks."""

import pytest
from distributed import nn_cases
from distributed.ranks import Ranks
from support import long


@pytest.mark.parametrize("by_sequence", [False, True])
@pytest.mark.parametrize("compiles", [False, True])
def test_a_column_then_row_mlp_matches_one_device(two, by_sequence, compiles):
    assert two.run(nn_cases.parallel_mlp, by_sequence, compiles) == [None, None]


def test_uneven_shards_of_a_sequence_raise_on_every_rank(two):
    assert two.run(nn_cases.uneven_sequence) == [8, 8]


@pytest.mark.parametrize("how", ["eager", "quantised", "checkpoint", long("compiled")])
def test_collectives_as_operations(two, how):
    assert two.run(nn_cases.collectives, how) == [None, None]


def test_a_collective_refuses_what_does_not_fit_on_every_rank(two):
    assert two.run(nn_cases.bad_collectives) == [2, 2]


def test_a_row_parallel_bias_of_transformer_engine_converts(two):
    assert two.run(nn_cases.converted_row_parallel_bias) == [None, None]


def test_each_rank_resumes_with_its_own_shards(two, tmp_path):
    assert two.run(nn_cases.resume, tmp_path) == [None, None]


@pytest.mark.parametrize("compiles", [False, long(True)])
def test_checkpointing_a_parallel_mlp_changes_nothing(two, compiles):
    assert two.run(nn_cases.checkpointed, compiles) == [None, None]


def test_ranks_agree_on_scales_unless_told_not_to(two):
    assert two.run(nn_cases.scales, True) == [(224, 28672)] * 2
    assert two.run(nn_cases.scales, False) == [(448, 57344), (224, 28672)]


def test_dropout_differs_across_shards_and_agrees_across_replicas(two):
    (first_shard, first_replica), (second_shard, second_replica) = two.run(nn_cases.masks)
    assert first_shard != second_shard and first_replica == second_replica


def test_a_state_dict_outlives_the_process_group():
    ranks = Ranks(2)
    assert ranks.run(nn_cases.state_without_a_process_group) == [None, None]
    ranks.close()


@pytest.mark.long
def test_each_rank_resumes_with_its_own_quantised_shards(two, tmp_path):
    assert two.run(nn_cases.resume_quantised, tmp_path) == [None, None]


def test_quantisers_reduce_their_amax_and_a_broadcast_reaches_a_quantised_tensor(two):
    assert two.run(nn_cases.quantised_shards) == [None, None]


@pytest.mark.parametrize("trained_ranks", [(0,), (1,), long((0, 1)), long(())], ids=str)
@pytest.mark.parametrize("name", ["current", *map(long, ("delayed", "block", "mxfp8", "nvfp4"))])
def test_data_parallelism_starts_from_the_first_ranks_exact_weights(two, name, trained_ranks):
    assert two.run(nn_cases.data_parallel_start, name, trained_ranks) == [None, None]


def test_a_hook_may_rename_the_shards_of_a_state_dict(two):
    assert two.run(nn_cases.shards_under_other_keys) == [None, None]
