"""Eight processes do the same at once."""

from evenstep.data.text import corpus
from tests.support.lab import wait_until
from tests.support.soak import SINGLE, cases, dice

CROWD = 8


def start_together(lab, commands, also=lambda: None):
    def wait_for_the_others():
        also()
        wait_until((lab.path / "set-off").exists)

    started = [lab.start(command, before=wait_for_the_others) for command in commands]
    lab.write("set-off", "")
    wait_until(lambda: all([command.has_ended() for command in started]))  # noqa: C419
    return started


@cases(
    "how, number",
    [(how, number) for how in ("run", "run -m") for number in range(3)],
    quick=[("run", 0)],
)
def test_eight_start_the_same_run(lab, single, count, how, number):
    command = f"{SINGLE} train.duration={12 + 100 * number}"
    for started in start_together(lab, [f"{how} {command}"] * CROWD):
        assert "Traceback" not in started.text
        assert started.code == 0 or "is already running" in started.wait(2).err
    (run,) = lab.runs()
    assert len(run.result["legs"]) == 1
    run.assert_identical_to(single(command))
    count("Eight starts of one run", "as a run" if how == "run" else "as a sweep")


@cases("number", range(3), quick=[])
def test_eight_fill_the_same_cache(lab, count, number):
    rng = dice("cache", number)
    lab.write("a.txt", "".join(rng.choices("abcdefg \n", k=2_000_000)))
    command = (
        "model=gpt model.layers=1 model.width=16 task=causal_lm data=text data.path=a.txt "
        "data.context=16 train.batch_size=2 train.duration=2 eval.max_samples=4"
    )

    def note_each_filling():
        write = corpus._write

        def noting(*arguments):
            with (lab.path / "fillings").open("a") as file:
                file.write("x")
            return write(*arguments)

        corpus._write = noting

    alone = lab.train(command, env={"EVENSTEP_CACHE": "own-cache"}, before=note_each_filling)
    once = (lab.path / "fillings").read_text()
    commands = [f"run {command} run_dir=run{n}" for n in range(CROWD)]
    for n, started in enumerate(start_together(lab, commands, note_each_filling)):
        started.wait()
        lab.run(f"run{n}").assert_identical_to(alone)
    assert (lab.path / "fillings").read_text() == once * 2
    count("Eight fillings of one cache", "filled once")
