import math
import random

import pytest
import torch
from transformers import optimization as hf

from evenstep.errors import UsageError
from evenstep.optim.schedules import PlateauState, Schedule
from tests.support import toys
from tests.support.settings import make_settings, plan_for

PEAK, STEPS = 0.01, 100


def schedule(**scheduler):
    changes = {"scheduler": scheduler, "optimizer__lr": PEAK, "eval__every": 1}
    return Schedule(make_settings(**changes).scheduler, PEAK, plan_for(**changes))


def rates(**scheduler):
    return list(map(schedule(**scheduler).rate, range(STEPS)))


def rates_of(make_scheduler):
    optimizer = torch.optim.SGD([torch.zeros(1)], PEAK)
    scheduler, found = make_scheduler(optimizer), []
    for _ in range(STEPS):
        found.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
    return found


@pytest.mark.parametrize("warmup", [0, 13])
@pytest.mark.parametrize(
    ("ours", "theirs", "options"),
    [
        ({"name": "constant"}, "constant_with_warmup", {}),
        ({"name": "linear"}, "linear", {}),
        ({"name": "cosine"}, "cosine", {}),
        ({"name": "cosine", "periods": 1.3}, "cosine", {"num_cycles": 1.3}),
        ({"name": "cosine_with_restarts", "cycles": 4}, "cosine_with_restarts", {"num_cycles": 4}),
        ({"name": "polynomial", "end_lr": 1e-7, "power": 3}, "polynomial", {"power": 3}),
        ({"name": "inverse_sqrt"}, "inverse_sqrt", {}),
        ({"name": "inverse_sqrt", "timescale": 5}, "inverse_sqrt", {"timescale": 5}),
        ({"name": "cosine", "end_lr": "10%"}, "cosine_with_min_lr", {"min_lr_rate": 0.1}),
        ({"name": "wsd"}, "warmup_stable_decay", {"num_decay_steps": 20}),
        (
            {"name": "wsd", "decay": 30, "shape": "sqrt"},
            "warmup_stable_decay",
            {"num_decay_steps": 30, "decay_type": "1-sqrt"},
        ),
        (
            {"name": "wsd", "decay": "70%", "shape": "linear"},
            "warmup_stable_decay",
            {"num_decay_steps": 70, "decay_type": "linear"},
        ),
    ],
)
def test_against_transformers(ours, theirs, options, warmup):
    expected = rates_of(
        lambda optimizer: hf.get_scheduler(theirs, optimizer, warmup, STEPS, options)
    )
    assert rates(**ours, warmup=warmup) == pytest.approx(expected, rel=1e-12, abs=1e-18)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({}, lambda o: torch.optim.lr_scheduler.MultiStepLR(o, [50, 75])),
        ({"milestones": ["1epoch", 7]}, lambda o: torch.optim.lr_scheduler.MultiStepLR(o, [7, 32])),
        ({"every": 30, "gamma": 0.5}, lambda o: torch.optim.lr_scheduler.StepLR(o, 30, 0.5)),
    ],
)
def test_steps_against_torch(ours, theirs):
    assert rates(name="step", **ours) == pytest.approx(rates_of(theirs), rel=1e-12)


@pytest.mark.parametrize("name", ["step", "inverse_sqrt"])
def test_the_end_rate_is_a_floor(name):
    assert min(rates(name=name, warmup=1, end_lr="50%")[1:]) == PEAK / 2


def test_warm_up_rises_from_the_start_rate():
    expected = [0.002, 0.004, 0.006, 0.008, 0.01, 0.01]
    assert rates(name="constant", warmup=4, start_lr=0.002)[:6] == pytest.approx(expected)


def test_phases_follow_each_other_and_the_last_rate_holds():
    phases = [
        {"duration": 10},
        {"duration": "20%", "end_lr": "50%"},
        {"duration": 40, "start_lr": 0.004, "end_lr": 0.001, "shape": "cosine"},
    ]
    expected = [
        *(PEAK * t / 5 for t in range(5)),
        *[PEAK] * 10,
        *(PEAK - 0.005 * t / 20 for t in range(20)),
        *(0.001 + 0.003 * (1 + math.cos(math.pi * t / 40)) / 2 for t in range(40)),
        *[0.001] * 25,
    ]
    assert rates(name="phases", warmup=5, phases=phases) == pytest.approx(expected)


def test_the_last_phase_may_take_the_rest():
    phases = [{"duration": "80%"}, {"end_lr": 0}]
    assert rates(name="phases", phases=phases) == pytest.approx(rates(name="wsd", shape="linear"))


@pytest.mark.parametrize("mode", ["min", "max"])
def test_plateau_against_torch(mode):
    options = {"factor": 0.5, "patience": 2, "threshold": 0.05, "cooldown": 3}
    ours, state = schedule(name="plateau", end_lr=1e-4, **options), PlateauState()
    optimizer = torch.optim.SGD([torch.zeros(1)], PEAK)
    theirs = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, mode, min_lr=1e-4, **options)
    generator = random.Random(0)
    for step in range(STEPS):
        metric = generator.uniform(1, 2)
        theirs.step(metric)
        state.observe(metric if mode == "min" else -metric, ours.settings)
        assert ours.rate(step, state.drops) == pytest.approx(optimizer.param_groups[0]["lr"])
    assert ours.rate(0, state.drops) == 1e-4


def test_a_plateau_is_remembered_across_a_stop(lab):
    command = f"{toys.SCRIPTED} +model.losses=[3,2,2,2,2,2] train.duration=6 log.every=1"
    command += " scheduler=plateau scheduler.patience=1 optimizer.lr=1"
    lab.train(command, "train.stop_after=3")
    assert lab.train(command).series("train/lr") == pytest.approx([1, 1, 1, 1, 0.1, 0.1])


def test_a_drop_comes_on_time_after_a_stop_one_step_before_it(lab):
    command = f"{toys.IDS} scheduler=step scheduler.milestones=[5] optimizer.lr=1 train.duration=7"
    lab.train(command, "train.stop_after=4")
    assert lab.train(command).series("train/lr") == pytest.approx([1] * 5 + [0.1] * 2)


@pytest.mark.parametrize("name", ["linear", "cosine", "polynomial", "wsd", "cosine_with_restarts"])
def test_a_horizon_stretches_the_schedule_or_ends_it_early(name):
    options = {"name": name, "end_lr": 1e-4, "warmup": 5} | ({"decay": 20} if name == "wsd" else {})
    for horizon in (60, 150):
        changes = {"scheduler": options, "train__duration": horizon}
        whole = Schedule(schedule(**options).settings, PEAK, plan_for(**changes))
        expected = [whole.rate(step) if step < horizon else 1e-4 for step in range(STEPS)]
        assert rates(**options, horizon=horizon) == pytest.approx(expected, rel=1e-12)


def test_an_inverse_square_root_can_start_flat_as_t5s_does():
    expected = [PEAK * math.sqrt(9 / max(step, 9)) for step in range(STEPS)]
    assert rates(name="inverse_sqrt", timescale=9, hold=9) == pytest.approx(expected, rel=1e-12)


def stairs(step, steps, every=10, horizon=0):
    return torch.tensor(0.5) ** (step // every) + horizon


def own(function, **options):
    return {"_target_": f"{__name__}.{function}", **options}


def test_an_own_function_scales_the_peak_also_during_the_warm_up():
    expected = [PEAK * (0.5 ** (t // 4) + 1) * min(1, t / 6) for t in range(STEPS)]
    assert rates(**own("stairs", every=4, horizon=1, warmup=6)) == pytest.approx(expected)


def forgets_to_return(step, steps):
    pass


def ends_below_zero(step, steps):
    return 1 - step / 98


def takes_only_the_step(step):
    return 1


def draws(step, steps):
    return random.random()


@pytest.mark.parametrize(
    ("scheduler", "expected"),
    [
        (own("forgets_to_return"), "returns None for step 0"),
        (own("ends_below_zero"), "for step 99"),
        (own("takes_only_the_step"), "called as f(step, steps)"),
        (own("draws"), "a resumed run would differ"),
        (own("stairs", every=0), "test_schedules.py:"),
        (own("stairs", evry=3), "Did you mean every?"),
        ({"_target_": "torch.optim.lr_scheduler.StepLR"}, "called as f(step, steps)"),
    ],
)
def test_mistakes_in_an_own_function_show_before_the_run(scheduler, expected):
    with pytest.raises(UsageError) as error:
        schedule(**scheduler).check()
    assert expected in str(error.value)


def test_an_own_function_is_part_of_the_run_and_may_do_without_its_length(lab):
    command = f"{toys.SEQUENCES} +scheduler._target_=mine.share"
    stream = "data._target_=mine.stream train.duration=1epoch"
    source = (
        "import torch\nfrom tests.support import toys\n"
        "class Rows(torch.utils.data.IterableDataset):\n"
        "    def __iter__(self): return iter(toys.sequences()['train'])\n"
        "def stream(): return {'train': Rows()}\n"
        "def share(step, steps): return "
    )
    lab.write("mine.py", source + "1 - step / steps")
    first = lab.plan(command)["run_id"]
    assert "steps is None" in lab.refused("run", command, stream)
    lab.write("mine.py", source + "1 / (1 + step) ** 1.0")
    assert lab.plan(command)["run_id"] != first
    rates = lab.train(command, stream).series("train/lr")
    assert rates == pytest.approx([1e-3 / n for n in (1, 2, 3, 4)])
    assert "schedule   mine.share" in lab.last.out
