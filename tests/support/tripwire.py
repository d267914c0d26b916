"""Kills a run at a chosen line of its own code, so that a kill lands where it is aimed."""

import json
import os
import signal
import sys
import threading
from collections import Counter
from typing import NamedTuple

from evenstep.train.trainer import Trainer

PHASES = ("start-up", "training", "saving", "background saving", "pruning", "last write")

_WATCHED = (
    *(f"/evenstep/{part}" for part in ("launch/", "runs/", "train/", "checkpoint/")),
    "/evenstep/parallel/world.py",
    "/shutil.py",
)
_ENTRANCES = {
    "Checkpointer._prune": "pruning",
    "Checkpointer.save": "saving",
    "Checkpointer._commit": "saving",
    "RunRecord.on_end": "last write",
    "Run._exit_callbacks": "last write",
    "Trainer.run": "training",
}


class Site(NamedTuple):
    phase: str
    rank: int
    function: str
    line: int


class _Tracer:
    """Forked ranks inherit it. It calls `visit` before each watched line that a rank runs."""

    def __init__(self):
        self.rank = self.pid = None
        self.has_trained = False

    def install(self):
        threading.settrace(self._on_call)
        sys.settrace(self._on_call)

    def _on_call(self, frame, _event, _argument):
        code = frame.f_code
        if not any(part in code.co_filename for part in _WATCHED):
            return None
        if code.co_qualname == "_work":
            self.rank, self.pid = frame.f_locals["rank_info"].rank, os.getpid()
        if self.pid != os.getpid() or not (phase := self._phase(frame)):
            return None
        self.has_trained |= phase == "training"
        function = f"{code.co_filename.rpartition('/')[2]}:{code.co_qualname}"
        # These span several phases.
        is_outer = code.co_qualname in ("_work", "_train", "Run.execute", "Run._train")

        def on_line(frame, event, _argument):
            if event == "line":
                now = self._phase(frame) if is_outer else phase
                self.visit(Site(now, self.rank, function, frame.f_lineno))
            return on_line

        return on_line

    def _phase(self, frame):
        if (thread := threading.current_thread()) is not threading.main_thread():
            return "background saving" if thread.name.startswith("save") else None
        while frame:
            if phase := _ENTRANCES.get(frame.f_code.co_qualname):
                return phase
            frame = frame.f_back
        return "last write" if self.has_trained else "start-up"


class Survey(_Tracer):
    """Notes each line that the ranks run."""

    def __init__(self, file):
        super().__init__()
        self._file = file

    def install(self):
        self._descriptor = os.open(self._file, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        super().install()

    def visit(self, site):
        os.write(self._descriptor, json.dumps(site).encode() + b"\n")

    def visits(self):
        return Counter(Site(*json.loads(line)) for line in self._file.read_text().splitlines())


class Tripwire(_Tracer):
    """On that visit to the site, kills the `victim`: the rank, the command, or all of them."""

    def __init__(self, site, visit, victim, witness):
        super().__init__()
        self._site, self._left, self._victim, self._witness = site, visit, victim, witness

    def visit(self, site):
        self._left -= site == self._site
        if site == self._site and not self._left:
            self._witness.write_text(site.phase)
            pids = {"rank": os.getpid(), "command": os.getpgrp(), "all": -os.getpgrp()}
            os.kill(pids[self._victim], signal.SIGKILL)


class RankFault:
    """Before a step, one rank is `killed`, `stopped` or `hung`, whatever its model."""

    def __init__(self, rank, step, fate):
        self._where, self._fate = (rank, step), fate

    def install(self):
        train_step = Trainer.train_step

        def train_step_or_fail(trainer, batches):
            if (trainer.world.rank, trainer.state.step + 1) == self._where:
                if self._fate == "hung":
                    threading.Event().wait()
                os.kill(os.getpid(), signal.SIGKILL if self._fate == "killed" else signal.SIGSTOP)
            train_step(trainer, batches)

        Trainer.train_step = train_step_or_fail
