import itertools
import math
from fractions import Fraction

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from evenstep.config.description import cautions, describe
from evenstep.errors import UsageError
from tests.support.settings import make_settings, plan_for

SIZES, BATCHES = st.integers(1, 300), st.integers(1, 64)


def batch_sizes(samples, batch, remainder):
    """One epoch, counted the slow way."""
    sizes = [len(range(samples)[start : start + batch]) for start in range(0, samples, batch)]
    return [size for size in sizes if size == batch or remainder == "keep"]


@given(SIZES, BATCHES, st.sampled_from(["keep", "drop"]), st.integers(1, 400))
def test_epochs_become_the_batches_that_one_would_count(samples, batch, remainder, hundredths):
    assume(sizes := batch_sizes(samples, batch, remainder))
    duration = f"{hundredths / 100}epochs"
    plan = plan_for(
        samples, train__batch_size=batch, train__remainder=remainder, train__duration=duration
    )
    assert plan.epoch.steps == len(sizes)
    assert plan.steps == math.ceil(Fraction(hundredths, 100) * len(sizes))


@given(SIZES, BATCHES, st.sampled_from(["keep", "drop"]), st.integers(1, 3000), st.integers(1, 9))
def test_samples_and_tokens_take_the_fewest_steps_that_reach_them(
    samples, batch, remainder, wanted, tokens
):
    assume(sizes := batch_sizes(samples, batch, remainder))
    for unit, each in (("samples", 1), ("tokens", tokens)):
        train = {"batch_size": batch, "remainder": remainder, "duration": f"{wanted}{unit}"}
        steps = plan_for(samples, tokens, train=train).steps
        seen = [size * each for size in itertools.islice(itertools.cycle(sizes), steps)]
        assert sum(seen[:-1]) < wanted <= sum(seen)


@given(st.integers(1, 10_000), st.integers(0, 100))
def test_percentages_round_up_in_exact_arithmetic(steps, percent):
    plan = plan_for(train__duration=steps, scheduler__warmup=f"{percent}%")
    assert plan.warmup_steps == -(-steps * percent // 100)


@given(SIZES, st.integers(1, 8), st.integers(1, 8), st.integers(1, 4), st.integers(1, 4))
def test_the_layout_changes_no_count_of_steps(samples, micro, accumulation, devices, nodes):
    common = {
        "train": {"batch_size": micro * accumulation * devices * nodes, "duration": "2.5epochs"},
        "scheduler__warmup": "7%",
        "eval__every": "100samples",
    }
    hardware = {"name": "cpu", "micro_batch_size": micro, "devices": devices, "nodes": nodes}
    spread, single = plan_for(samples, hardware=hardware, **common), plan_for(samples, **common)
    assert spread.layout.accumulation == accumulation
    assert vars(spread) | {"layout": None} == vars(single) | {"layout": None}


def test_a_thousand_rows_for_three_epochs():
    plan = plan_for(1000, train__duration="3epochs", scheduler__warmup="10%")
    assert (plan.steps, plan.warmup_steps) == (96, 10)


@pytest.mark.parametrize(("devices", "accumulation"), [(1, 10), (2, 5)])
def test_accumulation_is_derived(devices, accumulation):
    plan = plan_for(train__batch_size=100, hardware__micro_batch_size=10, hardware__devices=devices)
    assert plan.layout.accumulation == accumulation


@pytest.mark.parametrize(
    ("micro", "devices", "fixes"),
    [
        (15, 1, ["micro_batch_size=10 or 20", "batch_size=90 or 105"]),
        (50, 3, ["devices=2", "batch_size=150"]),
        (None, 3, ["devices=2 or 4", "batch_size=99 or 102"]),
    ],
)
def test_a_batch_that_does_not_divide_gets_the_nearest_choices(micro, devices, fixes):
    with pytest.raises(UsageError) as error:
        plan_for(train__batch_size=100, hardware__micro_batch_size=micro, hardware__devices=devices)
    assert all(fix in str(error.value) for fix in ["train.batch_size=100", *fixes])


def test_data_smaller_than_the_batch():
    settings, plan = make_settings(train__batch_size=16), plan_for(6, train__batch_size=16)
    assert describe(settings, plan)["epoch"].startswith("1 step of 6 samples")
    for remainder in ("drop", "error"):
        with pytest.raises(UsageError, match=f"remainder={remainder}.* 6 samples.*=16"):
            plan_for(6, train__batch_size=16, train__remainder=remainder)


def test_tokens_need_sequences():
    with pytest.raises(UsageError, match=r"train\.duration=1000tokens"):
        plan_for(train__duration="1e3tokens")


@pytest.mark.parametrize(
    ("scheduler", "caution"),
    [
        ({"name": "cosine", "warmup": 200}, "warmup=200 outlasts"),
        ({"name": "step", "milestones": [50, 150]}, "step 150 comes after"),
        ({"name": "phases", "phases": [{"duration": 101}]}, "phases outlast"),
    ],
)
def test_a_schedule_longer_than_the_run_is_pointed_out(scheduler, caution):
    (said,) = cautions(make_settings(scheduler=scheduler), plan_for(scheduler=scheduler))
    assert caution in said
