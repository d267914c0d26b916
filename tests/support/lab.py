"""Runs the real command line in a forked process, in an empty folder, as a user would."""

import gc
import json
import os
import signal
import subprocess
import sys
import time
import traceback
import warnings
from contextlib import suppress
from pathlib import Path

import psutil
import torch
import yaml
from safetensors.torch import load_file

from evenstep.cli import main

REPOSITORY = Path(__file__).resolve().parents[2]
TOYS = "tests.support.toys"
TIMEOUT = 180


def wait_until(condition, seconds=TIMEOUT):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.01)
    return value


def words(arguments):
    """Strings are split at spaces. Put one in a list to keep it whole."""
    return [
        str(word)
        for argument in arguments
        for word in (argument if isinstance(argument, list) else str(argument).split())
    ]


class Run:
    """A run folder, read without Evenstep's own readers."""

    def __init__(self, path):
        self.path = Path(path)

    @property
    def result(self):
        return json.loads((self.path / "result.json").read_text(), parse_constant=_refuse)

    @property
    def state(self):
        return self.result["status"], self.result["step"]

    @property
    def config(self):
        return yaml.safe_load((self.path / "config.yaml").read_text())

    @property
    def log(self):
        return (self.path / "log.txt").read_text()

    @property
    def weights(self):
        return load_file(self.path / "model.safetensors")

    @property
    def checkpoints(self):
        return sorted(int(path.name[5:]) for path in self.path.glob("checkpoints/step-*"))

    def rows(self, having="step"):
        file = self.path / "metrics.jsonl"
        lines = file.read_text().split("\n")[:-1] if file.exists() else []
        rows = [json.loads(line, parse_constant=_refuse) for line in lines]
        return [row for row in rows if having in row]

    def series(self, key):
        return [row[key] for row in self.rows(key)]

    def steps(self, key):
        return [row["step"] for row in self.rows(key)]

    def assert_identical_to(self, other):
        def timeless(run):
            return [{k: v for k, v in row.items() if k != "seconds"} for row in run.rows()]

        assert self.state == other.state
        assert timeless(self) == timeless(other)
        assert self.result["best"] == other.result["best"]
        self.assert_weights_match(other)

    def assert_weights_match(self, other, tolerance=0):
        torch.testing.assert_close(self.weights, other.weights, rtol=0, atol=tolerance)


def _refuse(constant):
    raise AssertionError(f"{constant} is not JSON")


class Command:
    def __init__(self, pid, output):
        self.pid, self._output, self.code = pid, output, None

    @property
    def out(self):
        return self._output.with_suffix(".out").read_text()

    @property
    def err(self):
        return self._output.with_suffix(".err").read_text()

    @property
    def text(self):
        return self.out + self.err

    @property
    def json(self):
        return json.loads(self.out)

    def has_ended(self):
        if self.code is None:
            pid, status = os.waitpid(self.pid, os.WNOHANG)
            self.code = os.waitstatus_to_exitcode(status) if pid else None
        return self.code is not None

    def wait(self, code=0):
        wait_until(self.has_ended)
        assert self.code == code, f"exit code {self.code}\n{self.text}"
        return self

    def wait_for(self, condition):
        wait_until(lambda: condition() or self.has_ended())
        assert condition(), self.text

    def signal(self, number, whole_group=False):
        (os.killpg if whole_group else os.kill)(self.pid, number)

    def descendants(self):
        return psutil.Process(self.pid).children(recursive=True)


def assert_gone(processes):
    def is_gone(process):
        with suppress(psutil.NoSuchProcess):
            return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
        return True

    wait_until(lambda: all(map(is_gone, processes)), seconds=20)


class Lab:
    def __init__(self, folder):
        self.path, self._outputs = folder / "work", folder / "output"
        for path in (self.path, self._outputs, folder / "home"):
            path.mkdir()
        self.env = {
            "HOME": str(folder / "home"),
            "XDG_CACHE_HOME": str(folder / "home/.cache"),
            "EVENSTEP_CACHE": str(folder / "cache"),
            "NETRC": str(folder / "home/.netrc"),
            "PYTHONPATH": f"{REPOSITORY}{os.pathsep}{REPOSITORY / 'src'}",
            "WANDB_MODE": "disabled",
        }
        self._commands = []

    def start(self, *arguments, env=None, before=None):
        """`before` runs in the forked process, ahead of the command."""
        output = self._outputs / str(len(self._commands))
        files = [output.with_suffix(suffix).open("w") for suffix in (".out", ".err")]
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # Python 3.12, about threads.
            pid = os.fork()
        if not pid:
            os._exit(self._be_command(words(arguments), env or {}, before, files))
        for file in files:
            file.close()
        self._commands.append(Command(pid, output))
        return self._commands[-1]

    def _be_command(self, arguments, env, before, files):
        try:
            gc.freeze()  # A collection would copy every page that holds an object of pytest's.
            os.setsid()
            os.chdir(self.path)
            os.environ.update(self.env | env)
            for descriptor, file in enumerate(files, start=1):
                os.dup2(file.fileno(), descriptor)
            sys.stdout, sys.stderr = (open(n, "w", 1, closefd=False) for n in (1, 2))  # noqa: SIM115
            signal.signal(signal.SIGINT, signal.default_int_handler)
            if before:
                before()
            return main(arguments)
        except SystemExit as exit:
            return exit.code or 0
        except BaseException:
            traceback.print_exc()
            return 99
        finally:
            sys.stdout.flush()

    def evenstep(self, *arguments, code=0, **options):
        return self.start(*arguments, **options).wait(code)

    def train(self, *arguments, into="run", code=0, **options):
        self.last = self.evenstep("run", *arguments, f"run_dir={into}", code=code, **options)
        return self.run(into)

    def run(self, name="run"):
        return Run(self.path / str(name))

    def runs(self):
        return [Run(file.parent) for file in sorted(self.path.rglob("result.json"))]

    def plan(self, *arguments):
        return self.evenstep("plan", *arguments, "--json").json

    def status(self, path=""):
        return self.evenstep("status", path, "--json").json

    def statuses(self):
        return sorted(entry["status"] for entry in self.status())

    def refused(self, *arguments, **options):
        """The message of a command that exits with 2, without a traceback and leaving nothing."""
        before = sorted(self.path.rglob("*"))
        command = self.evenstep(*arguments, code=2, **options)
        assert "Traceback" not in command.text
        assert [p for p in sorted(self.path.rglob("*")) if "__pycache__" not in p.parts] == [
            p for p in before if "__pycache__" not in p.parts
        ]
        return command.err

    def write(self, name, content):
        file = self.path / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(content if isinstance(content, bytes) else content.encode())
        return file

    def legs(self):
        return sum(len(run.result["legs"]) for run in self.runs())

    def execute(self, *command, env=None, code=0):
        """A process that starts from nothing."""
        finished = subprocess.run(
            words(command),
            cwd=self.path,
            env=os.environ | self.env | (env or {}),
            capture_output=True,
            text=True,
            timeout=TIMEOUT,
        )
        assert finished.returncode == code, finished.stdout + finished.stderr
        return finished

    def close(self):
        for command in self._commands:
            if not command.has_ended():
                command.signal(signal.SIGKILL, whole_group=True)
                wait_until(command.has_ended)
