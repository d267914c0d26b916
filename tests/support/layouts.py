"""The experiment that layouts are compared on, and the comparison."""

import pytest

from tests.support import networks, toys

# 37 samples leave a last batch of one, and a vocabulary of 11 divides by no degree.
GPT = (
    f"model=gpt data=custom data._target_={toys.PREFIX}.sequences +data.length=8 task=causal_lm "
    "model.layers=2 model.width=16 model.bias=true precision=fp64 "
    "train.batch_size=12 train.duration=10 train.clip_norm=0.5 log.every=1 eval.every=5 "
    "optimizer=sgd optimizer.lr=0.3 optimizer.momentum=0.9 optimizer.weight_decay=0.1"
)
LLAMA = f"{GPT} model.positions=rotary model.norm=rms model.feed_forward=swiglu model.kv_heads=2"
MOE = f"{GPT} model.experts=4 model.capacity_factor=1 model.aux_loss=0.1 model.feed_forward_width=8"
STACK = (
    f"{toys.SEQUENCES} model._target_={networks.PREFIX}.Stack precision=fp64 eval.every=5 "
    "optimizer=sgd optimizer.momentum=0.9 optimizer.weight_decay=0.1 train.clip_norm=1"
)


def on(devices, layout=""):
    """`on(4, "fsdp tensor=2")`. Keys are those of `parallel`, but for `micro`."""
    spelt = {"micro": "hardware.micro_batch_size"}
    settings = [f"hardware.devices={devices}"]
    for word in layout.split():
        key, equals, value = word.partition("=")
        settings.append(
            f"{spelt.get(key, f'parallel.{key}')}={value}" if equals else f"parallel={key}"
        )
    return " ".join(settings)


def assert_same_run(run, reference, tolerance=1e-10):
    """Every number in the record, and the final weights."""
    assert run.state == reference.state
    for row, expected in zip(run.rows(), reference.rows(), strict=True):
        timeless = {"seconds": 0}
        assert row | timeless == pytest.approx(
            expected | timeless, rel=tolerance, abs=tolerance / 100
        )
    run.assert_weights_match(reference, tolerance)
