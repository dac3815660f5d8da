"""The attention kernels of GPUs without TMA. `pytest --arch sm_80` runs all of attention's other tests on them too."""

import itertools
from dataclasses import replace

import pytest
import torch
from attention_cases import Case, assert_close
from support import long

from fusion.backends.cuda import nvrtc
from fusion.scheduler.attention import multistage_heuristics, scheduler

pytestmark = pytest.mark.parametrize("backend", ["emulator", "cuda"], indirect=True)

TRAINING = Case(backward=True, queries=139, keys=139, sms=1)
DECODING = Case(batch=2, heads=8, key_heads=2, queries=1, keys=700, dim=128)


@pytest.mark.parametrize(
    ("arch", "case", "features"),
    [
        (
            "sm_80",
            replace(TRAINING, heads=2, keys=261, dim=128, mask="lengths"),
            ["128 queries x 48 keys, 4 warps", "2 stages, 2 warps for each key, dQ by atomics"],
        ),
        ("sm_86", replace(TRAINING, queries=70, keys=70, dim=256, mask="causal"), ["32 queries x 32 keys", "no dQ"]),
        long("sm_89", replace(TRAINING, keys=300, dim=104, score="alibi", dropout=0.2), ["1 stage, dQ by atomics"]),
        long("sm_80", replace(TRAINING, heads=2, keys=264, score="bias"), ["bias or mask by cp.async"]),
        long("sm_80", replace(TRAINING, dim=192, value_dim=40, mask="documents", deterministic=True), ["no dQ"]),
        long("sm_80", replace(DECODING, queries=30, dim=40, mask="tensor", score="cap", sms=2), ["heads packed"]),
    ],
    indirect=["arch"],
    ids=lambda x: f"{x.mask}-{x.score}-{x.dim}" if isinstance(x, Case) else x if isinstance(x, str) else "",
)
def test_against_fp64(backend, arch, case, features):
    case.check(backend)
    schedules = "\n".join(case.schedules(backend))
    assert [each for each in features if each not in schedules] == [], schedules


@pytest.mark.parametrize("arch", ["sm_80"], indirect=True)
@pytest.mark.parametrize("sms", [1, long(None)])
def test_decoding_finds_few_live_keys_among_many_that_hold_nan(backend, arch, sms):
    """A warp reads the summary in chunks of 32 tiles, and here whole chunks are empty."""
    case = replace(DECODING, heads=4, key_heads=1, keys=9000, dim=32, mask="padding", sms=sms)
    inputs = case.inputs()
    is_live = inputs[4].fill_(False)
    is_live[0, 100:400] = is_live[0, 8990:] = is_live[1, 4200:4203] = True
    expected = case.reference(inputs)
    for x in inputs[1:3]:
        x.masked_fill_(~is_live[:, None, :, None], torch.nan)
    assert_close(case.compiled(backend, inputs)(*inputs), expected, case.dtype)


@pytest.mark.long
@pytest.mark.parametrize("arch", ["sm_80"], indirect=True)
@pytest.mark.parametrize("mask", ["window", "tensor"])
@pytest.mark.parametrize("shape", multistage_heuristics.HOLDING_KEYS, ids=str)
def test_each_shape_of_the_backward_pass(backend, arch, shape, mask, monkeypatch, request):
    monkeypatch.setattr(multistage_heuristics, "HOLDING_KEYS", [shape])
    multistage_heuristics.best_config.cache_clear()
    request.addfinalizer(multistage_heuristics.best_config.cache_clear)
    case = replace(TRAINING, heads=2, queries=270, keys=530, value_dim=56, mask=mask)
    case.check(backend)
    assert case.schedules(backend)[1].startswith("{} queries x {} keys".format(*shape))


@pytest.mark.parametrize(
    ("arch", "dim", "mask"),
    [
        each if each in {("sm_80", 128, "causal"), ("sm_120", 256, "documents")} else long(*each)
        for each in itertools.product(["sm_80", "sm_86", "sm_89", "sm_120"], [64, 128, 256], ["causal", "documents"])
    ],
    indirect=["arch"],
)
def test_kernels_fit_without_spills(backend, arch, dim, mask):
    """A kernel that took too much shared memory would not be planned."""
    if backend.name == "cuda":
        pytest.skip("it only compiles, and for generations that the installed GPU may be too old to imitate")
    case = Case(backward=True, queries=1000, keys=1000, dim=dim, mask=mask, sms=2)
    inputs = case.inputs()
    kernels = [x for x in case.compiled(backend, inputs).kernels(*inputs) if x.scheduler == "attention"]
    assert [nvrtc.resource_usage(x.source, arch).spill_bytes for x in kernels] == [0, 0]


@pytest.mark.long
@pytest.mark.parametrize("arch", ["sm_86"], indirect=True)
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_the_candidates_for_tuning_are_right(backend, arch, rank, monkeypatch):
    best, taken = scheduler.choose, []

    def choose(formulas, sizes, target):
        with monkeypatch.context() as patch:
            patch.setattr(scheduler, "choose", best)
            listed = list(scheduler.candidates(formulas, sizes, target))
        taken.append(listed[rank] != listed[0])
        return listed[rank]

    monkeypatch.setattr(scheduler, "choose", choose)
    replace(TRAINING, heads=2, keys=300, mask="padding").check(backend)
    assert taken and all(taken)
