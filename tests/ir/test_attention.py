"""The attention nodes mean what torch's own code computes, and dropout's generator is fair."""

import pytest
import torch
from attention_cases import MASKS, Case
from support import Backend

ATEN = Backend("aten")


@pytest.mark.parametrize("mask", [None, *MASKS])
def test_masks(mask):
    Case(batch=2, heads=4, key_heads=2, dim=16, mask=mask, backward=True).check(ATEN)


@pytest.mark.parametrize("score", ["cap", "alibi", "bias"])
def test_score_functions_with_dropout(score):
    Case(batch=2, heads=2, keys=70, dim=16, value_dim=8, score=score, dropout=0.2, backward=True).check(ATEN)


@pytest.mark.parametrize("probability", [0.1, 0.5])
def test_dropout_is_unbiased_and_its_rows_and_columns_are_uncorrelated(probability):
    case = Case(queries=2048, keys=2048, dropout=probability)
    noise = (case.kept(ATEN, case.inputs())[0, 0].double() - (1 - probability)) / (probability - probability**2) ** 0.5
    assert abs(noise.mean()) * 2048 < 4
    for x in (noise, noise.T):
        assert 0.9 < (x.sum(1) / 2048**0.5).std() < 1.1
        correlations = (x @ x.T / 2048**0.5)[~torch.eye(2048, dtype=torch.bool)]
        assert 0.99 < correlations.std() < 1.01 and correlations.abs().max() < 7
    for lag in range(1, 65):
        assert abs((noise[:, lag:] * noise[:, :-lag]).mean()) * 2048 < 4.5
