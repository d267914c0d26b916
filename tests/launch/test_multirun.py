import pytest

SWEEP = "run -m +experiment=digits optimizer=sgd,adamw,lion seed=0,1 train.duration=5"


@pytest.mark.parametrize("launcher", ["", "hydra/launcher=submitit_local"])
def test_a_command_line_sweep(lab, launcher):
    lab.evenstep(SWEEP, launcher)
    runs = lab.runs()
    assert {run.state for run in runs} == {("finished", 5)}
    points = sorted((run.config["optimizer"]["name"], run.config["seed"]) for run in runs)
    assert points == [(name, seed) for name in ("adamw", "lion", "sgd") for seed in (0, 1)]


def test_every_point_is_validated_before_any_starts(lab):
    assert "batch_size=0" in lab.refused("run -m +experiment=digits train.batch_size=64,0")
