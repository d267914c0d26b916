"""Read back with TensorBoard's own reader."""

import shutil

import numpy as np
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.support import toys

RUN = f"{toys.NOISY} eval.every=4 checkpoint.every=4 checkpoint.keep=null"


def assert_shows_record(reader, run):
    reader.Reload()
    keys = {key for row in run.rows() for key in row} - {"step"}
    assert set(reader.Tags()["scalars"]) == keys
    for key in keys:
        recorded = [(row["step"], np.float32(row[key])) for row in run.rows(key)]
        assert [(event.step, event.value) for event in reader.Scalars(key)] == recorded


def test_steps_that_are_taken_again_show_once(lab):
    run = lab.train(RUN, "log.tensorboard=true train.stop_after=7")
    watching = EventAccumulator(str(run.path / "tensorboard"))
    assert_shows_record(watching, run)
    shutil.rmtree(run.path / "checkpoints/step-7")

    lab.train(RUN, "log.tensorboard=true train.stop_after=1")
    assert run.steps("train/loss") == [1, 2, 3, 4, 5]
    assert_shows_record(EventAccumulator(str(run.path / "tensorboard")), run)
    assert_shows_record(watching, run)


def test_a_finished_run_can_be_logged_into_a_shared_folder(lab):
    lab.write("taken", "a file")
    run = lab.train(RUN, "log.tensorboard=taken")
    assert run.state == ("finished", 12)
    assert "cannot be written" in lab.last.err
    lab.train(RUN, "log.tensorboard=boards")
    assert_shows_record(
        EventAccumulator(str(lab.path / "boards/default" / run.result["run_id"])), run
    )
    assert not (run.path / "tensorboard").exists()


def test_two_runs_with_one_id_keep_their_own_events_in_a_shared_folder(lab):
    first = lab.train(RUN, "log.tensorboard=boards", into="first")
    for _ in range(2):
        second = lab.train(RUN, "log.tensorboard=boards train.stop_after=2", into="second")
    boards = sorted(lab.path.glob("boards/default/*"))
    for board, run in zip(boards, (first, second), strict=True):
        assert_shows_record(EventAccumulator(str(board)), run)
