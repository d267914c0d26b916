import sys

from tests.support import toys


def test_every_state_is_told_apart(lab):
    command = f"{toys.IDS} checkpoint.every=4"
    lab.train(command, into="runs/finished")
    lab.train(command, "train.stop_after=3", into="runs/paused")
    lab.train(command, into="runs/deep/diverged", env={"FAULT": "nan:train:5:0"}, code=1)
    lab.train(command, into="runs/failed", env={"FAULT": "raise:train:7:0"}, code=1)
    lab.train(command, into="runs/interrupted", env={"FAULT": "SIGKILL:train:10:0"}, code=-9)
    running = lab.start("run", command, "run_dir=runs/running", env={"FAULT": "wait:train:7:0"})
    running.wait_for((lab.path / "waiting").exists)
    lab.write("runs/other/config.yaml", "not: ours")
    (lab.path / "runs/loop").symlink_to(".")

    found = {entry["run_dir"].rpartition("/")[2]: entry for entry in lab.status()}
    assert all(name == entry["status"] for name, entry in found.items())
    steps = {
        "finished": 20,
        "paused": 3,
        "diverged": 5,
        "failed": 6,
        "interrupted": 8,
        "running": 6,
    }
    assert {name: entry["step"] for name, entry in found.items()} == steps
    table = lab.evenstep("status").out
    assert "RuntimeError: the toy broke" in table
    assert table.endswith("1 finished, 1 diverged, 1 failed, 1 paused, 1 interrupted, 1 running.\n")
    assert [entry["status"] for entry in lab.status("runs/paused")] == ["paused"]

    lab.evenstep("cancel runs")
    lab.write("go", "")
    running.wait()
    assert lab.run("runs/running").state == ("paused", 7)


def test_a_damaged_run_is_listed(lab):
    (lab.train(toys.IDS).path / "result.json").write_text("{")
    (entry,) = lab.status(".")
    assert (entry["status"], entry["detail"]) == ("interrupted", "result.json is damaged")


def test_no_runs(lab):
    assert lab.status() == []
    for command in ("status", "cancel", "sync"):
        assert "nowhere is not a folder" in lab.refused(command, "nowhere")


def test_status_imports_neither_torch_nor_hydra(lab):
    lab.train(toys.IDS)
    finished = lab.execute([sys.executable], "-X importtime -m evenstep status .")
    imported = {line.rpartition("|")[2].strip() for line in finished.stderr.splitlines()}
    assert "finished" in finished.stdout
    assert not imported & {"torch", "numpy", "hydra"}
