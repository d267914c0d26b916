from tests.support import networks
from tests.support.layouts import STACK

BRIEF = f"{STACK} precision=fp32 --steps 2"
SINGLE = f"{BRIEF} train.batch_size=7"


def verdicts(found):
    return {row["name"]: (row["verdict"], row["remark"]) for row in found["comparisons"]}


def test_a_model_with_a_plan_is_tried_on_every_layout_that_it_allows(lab):
    command = STACK.replace("precision=fp64", ""), networks.PLAN, "parallel.bucket_size=1K"
    found = lab.evenstep("check", *command, "--steps 2 --json").json
    assert (found["ok"], found["precision"]) == (True, "fp64")
    for part in ("micro", "zero", "fsdp", "tensor", "pipeline", "context", "bucket", "resume"):
        assert any(part in name for name in verdicts(found))
    assert max(row["grad_norm"] for row in found["comparisons"]) < 1e-12
    assert not list(lab.path.iterdir())


def test_dropout_and_batch_norm_are_named(lab):
    text = lab.evenstep("check", SINGLE, "+model.dropout=0.2 +model.batch_norm=true").out
    assert "expected: dropout and batch norm" in text
    assert "dropout in layers.*.dropout" in text
    assert "batch norm in layers.*.norm" in text
    assert "bit for bit" in text


def test_dropout_does_not_hide_a_model_that_mixes_samples(lab):
    model = f"model._target_={networks.PREFIX}.Centred +model.dropout=0.2"
    found = verdicts(lab.evenstep("check", SINGLE, model, "--json", code=1).json)
    verdict, remark = found["hardware.micro_batch_size=1"]
    assert verdict == "different"
    assert "depends on the others in its micro-batch" in remark


def test_validation_is_compared_too(lab):
    model = f"model._target_={networks.PREFIX}.CentredInEvaluation"
    row = lab.evenstep("check", SINGLE, model, "--json", code=1).json["comparisons"][0]
    assert (row["verdict"], row["loss"] < 1e-5 < row["val_loss"]) == ("different", True)


def test_state_that_no_checkpoint_holds_is_found(lab):
    model = f"model._target_={networks.PREFIX}.Counting"
    found = verdicts(lab.evenstep("check", SINGLE, model, "--json", code=1).json)
    assert found["stop after step 1 and resume"][0] == "different"


def test_what_cannot_be_checked_is_refused(lab):
    assert "sweep" in lab.refused("check", BRIEF, "seed=0,1")
    assert "no such argument" in lab.refused("check", BRIEF, "+model.depth=3")
