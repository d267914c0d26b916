import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from evenstep.config.fields import Size
from evenstep.config.layout import make_layout
from evenstep.errors import UsageError
from tests.support.settings import make_settings

MODEL = {"name": "gpt", "layers": 4, "heads": 8, "kv_heads": 4, "experts": 4}


def layout_of(devices, batch=48, micro=None, nodes=1, **parallel):
    hardware = {"name": "cpu", "devices": devices, "nodes": nodes, "micro_batch_size": micro}
    parallel = {"name": "ddp"} | parallel
    return make_layout(
        make_settings(model=MODEL, hardware=hardware, parallel=parallel, train__batch_size=batch)
    )


def test_the_data_parallel_degree_is_what_the_others_leave():
    layout = layout_of(8, nodes=2, micro=3, name="hsdp", tensor=2, pipeline=2, expert=2)
    assert (layout.data_parallel, layout.accumulation, layout.shard_size) == (4, 4, 4)
    assert len({layout.place(rank) for rank in range(16)}) == 16
    assert layout.place(13) == (1, 2, 0, 1)


def test_hybrid_sharding_stays_within_a_node():
    assert layout_of(4, nodes=3, name="hsdp").shard_size == 4
    assert layout_of(4, nodes=3, name="fsdp").shard_size == 12


def test_a_pipeline_gets_enough_micro_batches_by_default():
    assert layout_of(2, pipeline=2).accumulation == 8
    assert layout_of(2, batch=3, pipeline=2).accumulation == 3


@pytest.mark.parametrize(
    ("devices", "parallel", "expected"),
    [
        (1, {"tensor": 2}, ["parallel.tensor=2 does not divide the 1 device", "devices=2"]),
        (6, {"tensor": 2, "pipeline": 2}, ["parallel.pipeline=2 = 4", "parallel.pipeline=3"]),
        (6, {"tensor": 3}, ["does not divide model.heads=8", "parallel.tensor=2"]),
        (8, {"tensor": 8}, ["model.kv_heads=4", "parallel.tensor=4"]),
        (6, {"pipeline": 6}, ["exceeds model.layers=4", "parallel.pipeline=3"]),
        (4, {"pipeline": 4, "schedule": "interleaved"}, ["= 8 needs a block", "pipeline=2"]),
        (3, {"expert": 3}, ["model.experts=4"]),
        (4, {"name": "hsdp", "shard_size": 3}, ["parallel.shard_size=4"]),
        (2, {"sequence": True}, ["no effect without parallel.tensor"]),
        (2, {"schedule": "gpipe"}, ["no effect without parallel.pipeline"]),
        (2, {"reshard": False}, ["parallel=ddp does not take it", "fsdp, hsdp"]),
        (2, {"name": "fsdp", "pipeline": 2, "sync_gradients": "micro_batch"}, ["once a step"]),
        (2, {"backend": "nccl"}, ["needs GPUs"]),
        (2, {"pipeline": 2, "schedule": "interleaved", "batch": 10, "micro": 2}, ["size=1 or 5"]),
        (4, {"tensor": 2, "batch": 3}, ["2 data-parallel devices", "devices=2 or 6"]),
    ],
)
def test_an_impossible_layout_is_refused_with_ones_that_work(devices, parallel, expected):
    with pytest.raises(UsageError) as error:
        layout_of(devices, **parallel)
    assert all(part in str(error.value) for part in expected), error.value


DEGREE = st.sampled_from([1, 1, 2, 3, 4, 8])


@given(st.integers(1, 16), DEGREE, DEGREE, DEGREE, DEGREE, st.booleans())
def test_every_suggested_layout_works(devices, tensor, pipeline, context, expert, sequence):
    asked = {"devices": devices, "tensor": tensor, "pipeline": pipeline, "context": context}
    asked |= {"expert": expert, "sequence": sequence and tensor > 1, "batch": 720720}
    try:
        layout_of(**asked)
    except UsageError as error:
        for fix in str(error).partition(". Use ")[2].split("; or "):
            changes = re.findall(r"\.(\w+)=(\w+)", fix)
            assert changes
            layout_of(**asked | {key: value != "false" and int(value) for key, value in changes})


@pytest.mark.parametrize(
    ("text", "size"), [("80G", 80 * 2**30), ("1.5 GiB", 3 * 2**29), ("25mb", 25 * 2**20)]
)
def test_sizes(text, size):
    assert Size.parse(text).bytes == Size.parse(Size.parse(text)).bytes == size


@pytest.mark.parametrize("text", [80, "0G", "-1G", "G", "1e3M"])
def test_a_size_needs_an_amount_and_a_unit(text):
    with pytest.raises(ValueError, match="such as 80G"):
        Size.parse(text)
