"""Several optimizers in one run, Muon's split, and what callbacks write into the groups."""

import copy
import shutil

import pytest
import torch
from torch import nn, optim

from evenstep.errors import UsageError
from evenstep.optim.algorithms import Muon
from evenstep.optim.build import Updaters
from evenstep.optim.groups import group_names
from evenstep.parallel.model import ModelAndTask
from scripts.store_runs import STORED
from tests.support import optimizers, toys
from tests.support.layouts import on
from tests.support.oracle import plain_loop
from tests.support.settings import make_settings

EXACT = f"{toys.SEQUENCES} precision=fp64 train.shuffle=false"
OWN_SGD = {"_target_": "torch.optim.SGD", "lr": 0.1, "momentum": 0.9}


def updaters(model, **settings):
    return Updaters(make_settings(optimizer=settings).optimizer, model)


def test_groups_have_other_optimizers_through_a_pause_and_a_change_of_layout(lab):
    groups = (
        "[{match:head,name:adamw,lr:0.01,eps:0.001},"
        "{match:embedding,_target_:torch.optim.RMSprop,lr:5%,eps:0.01}]"
    )
    command = f"{EXACT} optimizer=sgd optimizer.momentum=0.9 scheduler=linear"
    lab.train(command, f"optimizer.groups={groups}", "train.stop_after=4", on(2, "fsdp"))
    assert "adamw at 0.01 for head, torch.optim.RMSprop at 0.005 for embedding" in lab.last.out
    assert "adamw updates 99 parameters: head.weight, biases and norms." in lab.last.out
    run = lab.train(command, f"optimizer.groups={groups}")

    class All:
        def __init__(self, model):
            head = [{"params": [model.head.weight]}, {"params": [model.head.bias]}]
            head[1]["weight_decay"] = 0
            body = [*model.hidden.parameters(), *model.norm.parameters()]
            made = (
                optim.SGD(body, 0.1, momentum=0.9),
                optim.AdamW(head, 0.01, eps=1e-3),
                optim.RMSprop(model.embedding.parameters(), 0.005, eps=0.01),
            )
            self.schedules = [optim.lr_scheduler.LambdaLR(o, lambda t: 1 - t / 10) for o in made]

        def step(self):
            for schedule in self.schedules:
                schedule.optimizer.step()
                schedule.step()

    torch.testing.assert_close(run.weights, plain_loop(All)[0].state_dict(), rtol=0, atol=1e-10)
    assert run.series("train/lr") == pytest.approx([0.1 * (1 - t / 10) for t in range(10)])


def test_a_group_may_have_a_key_that_the_optimizer_only_reads():
    model, target = nn.Linear(2, 1), f"{optimizers.PREFIX}.Signed"
    groups = [{"match": "bias", "use_sign": True}]
    updater = updaters(model, _target_=target, lr=1, groups=groups).build({"bias": model.bias})
    before, model.bias.grad = model.bias.item(), torch.tensor([7.0])
    updater.step()
    assert before - model.bias.item() == pytest.approx(1)
    with pytest.raises(UsageError, match=r"groups\.0\.use_sing=True.*never reads"):
        updaters(model, _target_=target, groups=[{"match": "bias", "use_sing": True}])


@pytest.mark.parametrize(
    ("group", "expected"),
    [
        (
            {"name": "adamww"},
            "groups.0.name=adamww: there is no such optimizer. Did you mean adamw",
        ),
        ({"name": "sgd", "betas": [0, 0]}, "groups.0.betas=[0,0]: sgd has no such argument"),
        ({"name": "sgd", "nesterov": True}, "groups.0.nesterov=true: it needs momentum"),
        ({"name": "sgd", "freeze": "x"}, "Set optimizer.freeze"),
        ({"optimizer": "sgd"}, "add its name or _target_"),
        ({"_target_": "torch.optim.SGD", "momentun": 1}, "optimizer.groups.0.momentun=1"),
        ({"name": "muon"}, "optimizer.groups.0.split=matrices"),
    ],
)
def test_mistakes_in_a_groups_optimizer(group, expected):
    with pytest.raises(UsageError) as error:
        model = toys.Tagger()
        built = updaters(model, name="adamw", groups=[{"match": "head"} | group])
        built.build(dict(model.named_parameters()))
    assert expected in str(error.value)


# Muon.


def convolutional():
    return nn.Sequential(nn.Conv2d(1, 2, 3), nn.Conv2d(2, 4, 3), nn.Linear(4, 4), nn.Linear(4, 2))


def tied():
    layers = {"tokens": nn.Embedding(5, 4), "mix": nn.Conv1d(4, 4, 1), "out": nn.Linear(4, 5)}
    layers["out"].weight = layers["tokens"].weight
    return nn.ModuleDict(layers)


def with_task():
    model = nn.ModuleDict({name: nn.Linear(2, 2) for name in ("body", "out")})
    return ModelAndTask(model, nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)))


def head_first():
    return nn.ModuleDict({name: nn.Linear(2, 2) for name in ("value_head", "lm_head", "body")})


@pytest.mark.parametrize(
    ("make", "options", "expected"),
    [
        (convolutional, {}, ["1.weight", "2.weight"]),
        (convolutional, {"adamw_for": "2"}, ["1.weight"]),
        (convolutional, {"split": "matrices"}, ["2.weight", "3.weight"]),
        (tied, {}, ["mix.weight"]),
        (with_task, {}, ["body.weight", "task.0.weight"]),
        (head_first, {}, ["body.weight"]),
    ],
)
def test_muon_has_the_hidden_layers(make, options, expected):
    groups = group_names(make(), make_settings(optimizer={"name": "muon", **options}).optimizer)
    assert [n for key, names in groups.items() if key.orthogonalised for n in names] == expected


def test_muon_updates_a_convolution_as_the_matrix_of_its_filters():
    torch.manual_seed(0)
    filters = nn.Parameter(torch.zeros(20, 2, 2, 3).to(memory_format=torch.channels_last))
    matrix = nn.Parameter(torch.zeros(20, 12))
    ours, theirs = Muon([filters], 0.1, 0, 0.95, True, 5, "original"), optim.Muon([matrix], 0.1, 0)
    for _ in range(3):
        matrix.grad = torch.randn(20, 12)
        filters.grad = matrix.grad.view(20, 2, 2, 3).contiguous(memory_format=torch.channels_last)
        ours.step()
        theirs.step()
    assert (filters.flatten(1) - matrix).norm() < 0.03 * matrix.norm()  # torch's is in bf16.


def test_a_run_with_the_earlier_split_is_finished_but_never_passed_off_as_a_new_one(lab):
    shutil.copytree(STORED / "0.1.0/kinds", lab.path, dirs_exist_ok=True)
    (folder,) = (lab.path / "runs/muon").iterdir()
    command = [word for word in lab.run(folder).result["arguments"] if "stop_after" not in word]
    assert lab.plan(command, "optimizer.split=hidden")["run_id"] != folder.name
    for pause in ("train.stop_after=2", ""):
        assert "began with optimizer.split=matrices" in lab.evenstep("run", command, pause).out
    assert lab.run(folder).state == ("finished", 8)

    new = lab.evenstep("run", command).out
    assert "muon updates 28 parameters: hidden.0.weight, hidden.1.weight." in new
    assert len(list(folder.parent.iterdir())) == 2
    assert "already finished" in lab.evenstep("run", command, "optimizer.split=matrices").out


# What a callback does to the groups.


def stepped(updater, lr):
    updater.set_rate(lr)
    rates = [group["lr"] for group in updater.optimizer.param_groups]
    updater.step()
    return rates


SETTINGS = [
    {"name": "sgd", "momentum": 0.9, "groups": [{"match": "head", "lr": "50%"}]},
    OWN_SGD | {"groups": [{"match": "head", "lr": "50%"}]},
    {"name": "sgd", "groups": [{"match": "head", "_target_": "torch.optim.SGD", "lr": "50%"}]},
]


@pytest.mark.parametrize("settings", SETTINGS)
@pytest.mark.parametrize("held", ["", "head", "nothing"])
def test_written_rates_are_used_and_reported_alike_on_every_rank(settings, held):
    model = toys.Tagger()
    tensors = {name: p for name, p in model.named_parameters() if name.startswith(held)}
    updater = updaters(model, **settings).build(tensors)
    groups = updater.optimizer.param_groups
    assert stepped(updater, 0.1) == [0.1, 0.1, 0.05, 0.05]
    assert updater.rate == 0.1

    for finish in (updater.step, updater.skip):  # Before an update, for that one.
        updater.set_rate(0.2)
        for group in groups:
            group["lr"] /= 4
        finish()
        assert updater.rate == 0.05
        assert stepped(updater, 0.2) == [0.2, 0.2, 0.1, 0.1]

    for lr in (0.4, 0.8):  # Between updates, also if it is the same again.
        groups[0]["lr"] = 0.2
        assert stepped(updater, lr) == [0.2, lr, lr / 2, lr / 2]
        assert updater.rate == 0.2
    assert stepped(updater, 0.4) == [0.1, 0.4, 0.2, 0.2]


@pytest.mark.parametrize("settings", SETTINGS)
@pytest.mark.parametrize("held", ["", "head", "nothing"])
def test_what_was_written_into_the_groups_comes_back_on_any_rank(settings, held):
    def options(updater):
        return [group | {"params": 0} for group in updater.optimizer.param_groups]

    model = toys.Tagger()
    factory, tensors = updaters(model, **settings), dict(model.named_parameters())
    unbroken = factory.build(tensors)
    for _ in range(2):
        stepped(unbroken, 0.1)
        for number, group in enumerate(unbroken.optimizer.param_groups):
            group.update(momentum=0.1 * number, weight_decay=1 / 3, mine=(1, "a"))
            group["lr"] *= 0.7
    resumed = factory.build({name: p for name, p in tensors.items() if name.startswith(held)})
    state = copy.deepcopy(unbroken.state())
    state["parameters"] = {n: s for n, s in state["parameters"].items() if n.startswith(held)}
    resumed.load_state(state, resumes=True)
    for lr in (0.3, 0.2):
        assert options(resumed) == options(unbroken)
        assert stepped(resumed, lr) == stepped(unbroken, lr)
        assert resumed.rate == unbroken.rate


def test_the_users_own_optimizer_is_handed_out():
    model = nn.Linear(2, 2)
    updater = updaters(model, **OWN_SGD).build(dict(model.named_parameters()))
    assert type(updater.optimizer) is optim.SGD
