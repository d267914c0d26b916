"""Callbacks as users write them, brought in through `_target_`."""

import copy
import os
import random
import signal
from collections import defaultdict, deque

import numpy as np
import torch
from torch import nn
from torch.nn.functional import cross_entropy

import evenstep
from tests.support import toys


def use(name, **arguments):
    key = f"+callbacks.{name.lower()}"
    settings = [f"{key}.{argument}={value}" for argument, value in arguments.items()]
    return " ".join([f"{key}._target_={__name__}.{name}", *settings])


def loss_on(model, batch):
    return cross_entropy(model(batch[0]).flatten(0, 1), batch[1].flatten())


class Steering(evenstep.Callback):
    """Grokfast's filter of the gradients, Lookahead and a Hessian probe, all with no state_dict."""

    def __init__(self):
        self.window = deque(maxlen=3)

    def on_start(self, run):
        self.model = run.model
        self.weights = list(run.model.parameters())
        self.slow = copy.deepcopy(run.model.head)
        self.first = float(run.model.head.bias.detach().sum())
        run.log("first", self.first)

    def before_update(self, run):
        self.window.append([weight.grad.clone() for weight in self.weights])
        for weight, *gradients in zip(self.weights, *self.window, strict=True):
            weight.grad += 0.5 * sum(gradients) / len(gradients)

    def after_step(self, run):
        if run.step % 3:
            return
        with torch.no_grad():
            for slow, fast in zip(
                self.slow.parameters(), self.model.head.parameters(), strict=True
            ):
                fast.copy_(slow.lerp_(fast, 0.5))
        loss = loss_on(run.model, next(run.batches("train")))
        gradient = torch.autograd.grad(loss, self.weights, create_graph=True)
        product = torch.autograd.grad(gradient, self.weights, [g.detach() for g in gradient])
        run.log("curvature", torch.nn.utils.get_total_norm(product))

    def after_eval(self, run, metrics):
        with run.averaged_weights(), torch.no_grad():
            run.log("val/averaged_loss", loss_on(run.model, next(run.batches("val"))))

    def on_end(self, run):
        run.log("moved", float(run.model.head.bias.detach().sum()) - self.first)


def assorted():
    return {
        "tensor": torch.arange(6, dtype=torch.bfloat16).view(2, 3).T,
        "array": np.arange(4, dtype=np.float32).reshape(2, 2),
        "number": np.int16(3),
        "deque": deque([1.5, float("inf")], maxlen=4),
        "set": {1, 2},
        "tuple": (None, "a", [True]),
        "keys": {1: "a", (2, 3): b"b", "$tensor": 0},
        "counts": defaultdict(int, a=1),
    }


class Dice(evenstep.Callback):
    """Draws and logs in every hook. KILL=hook:step kills it there."""

    def __init__(self, stop_at=None):
        self.calls, self.stop_at, self.kept = [], stop_at, None

    def _note(self, run, hook):
        draw = float(torch.rand(())) + np.random.rand() + random.random()
        toys.trace("draws", [hook, run.step, draw])
        self.calls += [hook] * (hook != "on_start")
        run.log(hook, draw + len(self.calls))
        if os.environ.get("KILL") == f"{hook}:{run.step}":
            os.kill(os.getpid(), signal.SIGKILL)

    def on_start(self, run):
        assert repr(self.kept) == repr(assorted() if run.step else None)
        self._note(run, "on_start")

    def before_update(self, run):
        self._note(run, "before_update")

    def after_step(self, run):
        self.kept = assorted()
        run.model.eval()
        next(run.batches("train"))
        self._note(run, "after_step")
        run.log("seen_loss", run.metrics["train/loss"])
        if run.step == self.stop_at and toys.rank() == run.world.size - 1:
            run.stop("enough")

    def after_eval(self, run, metrics):
        self._note(run, "after_eval")
        if run.step == self.stop_at:
            run.model.unused.bias.data += 1

    def on_end(self, run):
        self._note(run, "on_end")

    def state_dict(self):
        return {"calls": self.calls, "kept": self.kept}

    def load_state_dict(self, state):
        vars(self).update(state)


class Online(evenstep.Callback):
    """Trains a linear probe with an optimizer of its own, and counts in a closure."""

    def on_start(self, run):
        self.head = nn.Linear(3, 3)
        self.optimizer = torch.optim.Adam(self.head.parameters())
        self.scheduler = torch.optim.lr_scheduler.StepLR(self.optimizer, 2)
        self.sums = {weight: torch.zeros_like(weight) for weight in run.model.layers.parameters()}
        self.generator, self.run = np.random.default_rng(0), run
        self.sizes = sizes = []
        run.model.register_forward_hook(lambda _, __, output: sizes.append(len(output)))

    def before_update(self, run):
        for weight, total in self.sums.items():
            total.add_(weight.grad)

    def after_step(self, run):
        inputs, targets = next(run.batches("val"))
        loss = cross_entropy(self.head(run.model(inputs)), targets)
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        self.scheduler.step()
        total = sum(total.sum() for total in self.sums.values())
        run.log("online", loss + total + len(self.sizes) + self.generator.random())


class Judge(evenstep.Callback):
    def after_eval(self, run, metrics):
        run.log("val/distance", abs(run.step - 4))


class Tempered(evenstep.Task):
    """A task with a parameter and a buffer of its own."""

    def __init__(self):
        super().__init__()
        self.temperature = nn.Parameter(torch.ones(()))
        self.register_buffer("shift", torch.linspace(0, 1, toys.VOCABULARY))

    def loss(self, output, batch):
        logits = (output + self.shift) / self.temperature
        return cross_entropy(logits.transpose(1, 2), batch[1], reduction="none")


class Lossless(evenstep.Task):
    """Trains on a loss that evaluation does not know."""

    def step(self, step):
        step.log("own", step.backward(loss_on))
        step.update()

    def metrics(self, output, batch):
        return {"size": output.abs().mean((1, 2))}


class Lightning(evenstep.Callback):
    def on_train_batch_end(self, trainer, module):
        pass


class Misspelt(evenstep.Callback):
    def afterstep(self, run):
        pass


class Signature(evenstep.Callback):
    def after_eval(self, run):
        pass


class Forgetful(evenstep.Callback):
    def state_dict(self):
        return {}


class Stranger:
    pass


class Faulty(evenstep.Callback):
    def __init__(self, fault):
        self.fault = fault

    def on_start(self, run):
        match self.fault:
            case "iterator":
                self.batches = run.batches("train")
            case "name":
                run.log("train/loss", 1.0)
            case "vector":
                run.log("all", torch.ones(3))
            case "metric":
                run.log("val/accuracy", 1.0)

    def after_step(self, run):
        if self.fault == "late":
            self.snapshot = copy.deepcopy(run.model)
        elif self.fault == "raise":
            run.log("gradient", run.model.head.weight.grad.norm())
