import pytest

from evenstep.config.fields import Section
from evenstep.config.identity import ADDED_LATER, Fingerprints, hashed_values, run_id
from tests.support.settings import make_settings


def id_of(fingerprints=None, **changes):
    return run_id(make_settings(**changes), fingerprints or Fingerprints("data"))


def test_the_ids_of_the_shipped_experiments_never_change(lab):
    """If this fails, users' runs would no longer be found. List new settings in `ADDED_LATER`."""
    assert lab.plan("+experiment=digits")["run_id"] == "738419a0ac0e"


def test_the_ids_of_all_kinds_never_change():
    golden = {
        "model=linear": "62b0961090a8",
        "model=mlp": "1eab80fe4e9c",
        "model=cnn": "79f1b7ee1f4d",
        "model=gpt": "39c49b11d51e",
        "data=digits": "1eab80fe4e9c",
        "data=fashion_mnist": "e8f8baba829b",
        "data=shakespeare": "a8e9614bf619",
        "task=classification": "1eab80fe4e9c",
        "task=regression": "f9b2ff3a5b21",
        "task=causal_lm": "f5a8268aaac7",
        "optimizer=sgd": "c8464380cb69",
        "optimizer=adam": "ae7edc688220",
        "optimizer=adamw": "1eab80fe4e9c",
        "optimizer=adagrad": "b3284236512b",
        "optimizer=rmsprop": "d6ce40e3512e",
        "optimizer=adafactor": "30320e877342",
        "optimizer=lion": "d1dd55a4ad51",
        "optimizer=muon": "1ded7dfdccb1",
        "optimizer=schedule_free_adamw": "10f694461fe3",
        "scheduler=constant": "1eab80fe4e9c",
        "scheduler=linear": "60376c752e10",
        "scheduler=cosine": "71b3f8a8dde9",
        "scheduler=cosine_with_restarts": "707127bec258",
        "scheduler=polynomial": "ad08f988c40c",
        "scheduler=inverse_sqrt": "3c932da3c71c",
        "scheduler=wsd": "869854b34525",
        "scheduler=step": "a1a1d13a9314",
        "scheduler=plateau": "6d5943b3d8b0",
        "scheduler=phases": "4dde3e0a7aa0",
        "precision=fp32": "1eab80fe4e9c",
        "precision=tf32": "4397847d6fa3",
        "precision=bf16": "54e40c8a3f12",
        "precision=fp16": "7deb5bc018fe",
        "precision=bf16_weights": "7cd5ad1bd99c",
        "precision=fp16_weights": "552aaa967a14",
        "precision=fp64": "3921d450d0bd",
    }
    found = {}
    for key in golden:
        group, kind = key.split("=")
        node = {"name": kind, **({"phases": [{}]} if kind == "phases" else {})}
        node |= {"split": "matrices"} if kind == "muon" else {}  # What its stored runs had.
        found[key] = id_of(**{group: node}, eval__every=5)
    assert found == golden


@pytest.mark.parametrize(
    "changes",
    [
        {"hardware": {"name": "cpu", "devices": 2, "micro_batch_size": 4, "workers": 3}},
        {"log__every": 1, "eval__every": 7, "eval__at_start": True, "checkpoint__keep": 9},
        {"wandb__mode": "online", "root": "there", "run_dir": "here", "name": "x", "fresh": True},
        {"train__stop_after": "1h", "data__path": "moved"},
        {"optimizer__lr": "1e-3", "train__duration": "1e2 Steps", "optimizer__betas": "(.9, .999)"},
    ],
)
def test_speed_place_and_spelling_leave_the_id_alone(changes):
    assert id_of(**changes) == id_of()


def test_whatever_decides_the_result_changes_the_id():
    ids = [
        id_of(),
        id_of(seed=1),
        id_of(train__data_seed=1),
        id_of(train__duration=101),
        id_of(train__batch_size=16),
        id_of(train__shuffle=False),
        id_of(optimizer__eps=1e-7),
        id_of(optimizer__groups=[{"match": "head", "eps": 1}]),
        id_of(optimizer__groups=[{"match": "head", "eps": 2}]),
        id_of(model__hidden=[64]),
        id_of(data__holdout=0.3),
        id_of(precision__name="bf16"),
        id_of(eval__metric="val/accuracy"),
        id_of(eval__every=5, eval__patience=2),
        id_of(eval__every=6, eval__patience=2),
        id_of(eval__every=5, scheduler__name="plateau"),
        id_of(eval__every=6, scheduler__name="plateau"),
        id_of(Fingerprints("other data")),
        id_of(Fingerprints("data", code="code")),
        id_of(Fingerprints("data", init="weights")),
    ]
    assert len(set(ids)) == len(ids)


def test_a_later_setting_counts_only_once_it_leaves_its_legacy_value(monkeypatch):
    class Before(Section):
        size: int = 1

    class After(Before):
        smoothing: float = 0.1

    monkeypatch.setitem(ADDED_LATER, After, {"smoothing": 0.0})
    assert hashed_values(After(smoothing=0)) == hashed_values(Before())
    assert hashed_values(After()) == {"size": 1, "smoothing": 0.1}


def test_each_later_setting_is_a_field_of_its_class():
    for section, legacy in ADDED_LATER.items():
        assert legacy.keys() <= section.model_fields.keys(), section


def test_the_users_code_counts_but_not_its_comments(lab):
    def plan(block):
        lab.write("nets/parts/blocks.py", block)
        return lab.plan("+experiment=digits model=custom model._target_=nets.main.make")["run_id"]

    lab.write("nets/__init__.py", "")
    lab.write("nets/main.py", "from .parts import blocks\ndef make(): return blocks.block()")
    original = plan("import torch\ndef block(): return torch.nn.Linear(64, 10)")
    commented = 'import torch\n\ndef block():\n  """Doc."""\n  return torch.nn.Linear(64,10) # x'
    assert plan(commented) == original
    assert plan("import torch\ndef block(): return torch.nn.Linear(64, 11)") != original
