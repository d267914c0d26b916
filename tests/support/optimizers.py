"""Small optimizers with the traits of published ones, brought in through `_target_`."""

import itertools
import random
from collections import defaultdict, deque, namedtuple
from enum import IntEnum

import numpy as np
import torch
from torch import optim

from tests.support import toys

PREFIX = "tests.support.optimizers"


def widened():
    """A model whose matrices carry an attribute, as muP's do, and whose head reads it."""
    model = toys.Tagger()
    for number, parameter in enumerate(model.parameters()):
        parameter.width = 1 + number % 3
    model.head.register_forward_hook(lambda head, _, output: output * (head.weight.width > 0))
    return model


def sparse():
    model = toys.Tagger()
    model.embedding.sparse = True
    return model


def by_position(groups, lr, factor=0.25):
    for number, group in enumerate(groups):
        group["lr"] = lr * factor**number
    return optim.SGD(groups, lr, momentum=0.9)


def by_width(groups, lr):
    """Splits each group and leaves an empty one, as mup.MuAdam does."""
    split = []
    for group in groups:
        for width in (3, 2, 1, 7):
            alike = [p for p in group["params"] if p.width == width]
            split.append(group | {"params": alike, "lr": lr / width})
    return optim.SGD(split, lr, momentum=0.9)


def flattening(groups, lr):
    return optim.SGD([p for group in groups for p in group["params"]], lr)


def forgetful(groups, lr):
    return optim.SGD(groups[:1], lr)


def with_idle_scheduler(groups, lr):
    optimizer = optim.SGD(groups, lr)
    optim.lr_scheduler.LambdaLR(optimizer, lambda step: step / 10)
    return optimizer


def with_stepped_scheduler(groups, lr):
    optimizer = optim.SGD(groups, lr)
    scheduler = optim.lr_scheduler.StepLR(optimizer, 3, 0.5)
    optimizer.register_step_post_hook(lambda *_: scheduler.step())
    return optimizer


def with_closure(groups, lr):
    optimizer, calls = optim.SGD(groups, lr), 0

    def damp(*_):
        nonlocal calls
        calls += 1
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                parameter.grad /= calls

    optimizer.register_step_pre_hook(damp)
    return optimizer


class Lookahead(optim.Optimizer):
    """It copies the weights when it is built, and its `state_dict` has a form of its own."""

    def __init__(self, groups, lr, k=3):
        self.inner, self.k, self.calls = optim.AdamW(groups, lr), k, 0
        self.param_groups, self.defaults = self.inner.param_groups, self.inner.defaults
        self.slow = {id(p): p.detach().clone() for g in self.param_groups for p in g["params"]}

    @torch.no_grad()
    def step(self):
        self.inner.step()
        self.calls += 1
        for group in self.param_groups if self.calls % self.k == 0 else ():
            for parameter in group["params"]:
                parameter.copy_(self.slow[id(parameter)].lerp_(parameter, 0.5))

    def state_dict(self):
        return {"inner": self.inner.state_dict()}


class _Stepwise(optim.Optimizer):
    def __init__(self, groups, lr):
        super().__init__(groups, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for parameter in group["params"]:
                direction = self.direction(parameter, self.state[parameter], group)
                parameter.sub_(direction.to(parameter.dtype), alpha=group["lr"])


class Strided(_Stepwise):
    """Its state is transposed, expanded, of other types, and shares memory."""

    def direction(self, parameter, state, group):
        gradient = parameter.grad.reshape(len(parameter), -1)
        if not state:
            both = torch.zeros(2, *gradient.T.shape)
            state["all"] = [both, {"mean": both[0].T, "weights": parameter.view(-1)}]
            state["scale"] = torch.ones(1, dtype=torch.float64).expand(gradient.shape)
            state["signs"] = (torch.zeros_like(gradient, dtype=torch.int8),)
        both, views = state["all"]
        assert views["mean"].stride() == both[0].T.stride() and not state["scale"].stride(0)
        views["mean"].lerp_(gradient.float(), 0.1)
        views["weights"].mul_(0.99)
        state["scale"][0, 0] *= 1 - 1e-9
        state["signs"][0].bitwise_xor_((gradient > 0).to(torch.int8))
        return (both[0].T * state["scale"] + 0.01 * state["signs"][0]).reshape(parameter.shape)


class Graft(IntEnum):
    NONE, SGD = 0, 1


Moments = namedtuple("Moments", "first count")


class Preconditioner:
    __slots__ = ("dtype", "graft", "history", "moments", "owner")

    def __init__(self, parameter):
        self.owner, self.graft, self.dtype = parameter, Graft.SGD, parameter.dtype
        self.history, self.moments = deque(maxlen=2), Moments(0, np.float32(0))


class Shampoo(_Stepwise):
    """Its state is in objects, as that of ScalableShampoo."""

    def direction(self, parameter, state, group):
        own = state.setdefault("preconditioner", Preconditioner(parameter))
        assert own.graft is Graft.SGD and own.owner is parameter
        own.history.append(parameter.grad.to(own.dtype, copy=True))
        own.moments = Moments(own.moments.first + sum(own.history), own.moments.count + 0.1)
        return own.moments.first * float(0.05 / own.moments.count)


class Attributes(_Stepwise):
    """Its state is anywhere but in `state`."""

    def __init__(self, groups, lr, noise=0.01):
        super().__init__(groups, lr)
        self.noise, self.visits, self.total = noise, defaultdict(int), torch.zeros(1)
        self.generators = torch.Generator().manual_seed(1), random.Random(2)
        self.numpy = np.random.default_rng(3)

    def direction(self, parameter, state, group):
        self.visits[parameter] += 1
        self.total += parameter.grad.abs().mean()
        group["seen"] = group.get("seen", 0) + 1
        parameter.last = getattr(parameter, "last", 0) / 2 + parameter.grad
        noise = torch.randn(parameter.shape, generator=self.generators[0])
        noise *= self.noise * self.generators[1].random() * self.numpy.normal()
        return parameter.last / (self.visits[parameter] + self.total + group["seen"]) + noise


class Counting(_Stepwise):
    def __init__(self, groups, lr):
        super().__init__(groups, lr)
        self.steps = itertools.count(1)

    def direction(self, parameter, state, group):
        return parameter.grad / next(self.steps)


class Functional(_Stepwise):
    def direction(self, parameter, state, group):
        return state.setdefault("rule", lambda: parameter.grad)()


class OwnBackward(optim.SGD):
    def step(self, closure=None):
        closure().backward()


class SAM(optim.Optimizer):
    """Sharpness-aware minimisation, which finds the first gradient in place."""

    def __init__(self, groups, lr, rho=0.05):
        self.base, self.rho = optim.SGD(groups, lr, momentum=0.9), rho
        super().__init__(self.base.param_groups, self.base.defaults)

    @torch.no_grad()
    def first_step(self):
        tensors = [p for group in self.param_groups for p in group["params"]]
        norm = torch.stack([p.grad.norm() for p in tensors]).norm()
        for parameter in tensors:
            self.state[parameter]["start"] = parameter.data.clone()
            parameter.add_(self.rho * parameter.grad / (norm + 1e-12))
        self.zero_grad()

    def second_step(self):
        for parameter, state in self.state.items():
            parameter.data = state["start"]  # Other memory, as in the best-known version.
        self.base.step()

    def step(self, closure=None):
        self.first_step()
        closure()
        self.second_step()


class TwoStepSAM(SAM):
    def step(self):
        raise NotImplementedError


class OptionalSAM(SAM):
    def step(self, closure=None):
        return super().step(closure) if closure else self.base.step()


class Curvature(optim.SGD):
    """Divides by the Hessian's row sums, as Sophia does by an estimate of its diagonal."""

    def step(self):
        tensors = [p for group in self.param_groups for p in group["params"]]
        rows = torch.autograd.grad(sum(p.grad.sum() for p in tensors), tensors)
        for parameter, row in zip(tensors, rows, strict=True):
            parameter.grad = parameter.grad.detach() / (1 + row.abs())
        super().step()


class GlobalClip(optim.Adam):
    """Couples the parameters only while the gradient is large, as LAMB does."""

    def step(self):
        torch.nn.utils.clip_grad_norm_([p for g in self.param_groups for p in g["params"]], 50)
        super().step()


class Patient(optim.SGD):
    """Gathers a sum over all parameters, which it uses only after many steps, as Prodigy does."""

    total = calls = 0

    def step(self):
        tensors = [p for group in self.param_groups for p in group["params"]]
        self.total += sum(p.grad.abs().sum().item() for p in tensors)
        self.calls += 1
        for parameter in tensors if self.calls > 100 else ():
            parameter.grad /= self.total
        super().step()


class Langevin(_Stepwise):
    def direction(self, parameter, state, group):
        return parameter.grad + 0.01 * torch.randn_like(parameter)


class Signed(_Stepwise):
    """Reads a key of a group that is none of its arguments, as GaLore does `rank`."""

    def direction(self, parameter, state, group):
        return parameter.grad.sign() if group.get("use_sign") else parameter.grad


class Wrapping(optim.Optimizer):
    """The optimizer that it wraps has groups of its own."""

    def __init__(self, groups, lr):
        super().__init__(groups, {"lr": lr})
        self.inner = optim.Adam([p for group in self.param_groups for p in group["params"]], lr)

    def step(self):
        self.inner.step()


class SelfWarming(optim.SGD):
    calls = 0

    def step(self):
        self.calls += 1
        for group in self.param_groups:
            group["lr"] = self.defaults["lr"] * min(1, self.calls / 5)
        super().step()


def with_absolute_scheduler(groups, lr):
    optimizer = optim.SGD(groups, lr)
    scheduler = optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step))
    optimizer.register_step_post_hook(lambda *_: scheduler.step())
    return optimizer
