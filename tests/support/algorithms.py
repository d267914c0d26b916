"""Training algorithms as users write them, each beside a plain torch loop that does the same."""

import torch
from torch import nn
from torch.nn.functional import cross_entropy, normalize, softplus
from torch.utils.data import TensorDataset

import evenstep

PREFIX = __name__
STEPS, BATCH, RATE = 5, 12, 0.1
COMMAND = (
    f"model=custom model._target_={PREFIX}.Nets data=custom data._target_={PREFIX}.points "
    f"precision=fp64 optimizer=sgd optimizer.lr={RATE} optimizer.momentum=0.5 log.every=1 "
    f"train.batch_size={BATCH} train.duration={STEPS} train.shuffle=false task=custom"
)


def tensors(size):
    generator = torch.Generator().manual_seed(size)
    x, noise = torch.randn(2, size, 4, dtype=torch.float64, generator=generator)
    return x, (x[:, 0] > -0.3).long() + (x[:, 1] > 0.2).long(), noise


def points(form="triples"):
    """26 samples leave a last batch of two, so that one of three ranks has nothing to do."""

    def split(size):
        x, y, noise = tensors(size)
        if form == "dicts":
            return [
                {"x": a, "labels": b, "name": f"p{n}"}
                for n, (a, b) in enumerate(zip(x, y, strict=True))
            ]
        return {"triples": TensorDataset(x, y, noise), "pairs": TensorDataset(x, y), "bare": [*x]}[
            form
        ]

    return {"train": split(26), "val": split(17)}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def forward(self, x):
        return x + self.linear(x).tanh()


class Nets(nn.Module):
    """FSDP makes a unit of each block."""

    def __init__(self):
        super().__init__()
        self.generator = nn.Sequential(Block(), Block())
        self.critic = nn.Sequential(Block(), Block(), Block())
        self.head = nn.Linear(4, 3)

    def forward(self, x):
        return self.head(self.critic(x))

    def score(self, x):
        return self.head(self.critic(x))[:, 0]


class Plain:
    """The loop round one step of an algorithm. `take(model, batch, optimizer)` returns the loss."""

    def __init__(self, take, *others):
        torch.manual_seed(0)
        self.model = Nets().double()
        optimizer = torch.optim.SGD([*self.model.parameters(), *others], RATE, momentum=0.5)
        batches = list(zip(*(tensor.split(BATCH) for tensor in tensors(26)), strict=True))
        self.losses = [take(self.model, batches[n % 3], optimizer).item() for n in range(STEPS)]


def descend(loss, optimizer, parameters=None):
    optimizer.zero_grad()
    loss.backward(inputs=parameters and list(parameters))
    optimizer.step()
    return loss


# A GAN, whose critic has a gradient penalty in every second step.


def critic_loss(model, batch, penalised):
    real, _, noise = batch
    fake = model.generator(noise)
    losses = softplus(-model.score(real)) + softplus(model.score(fake))
    if not penalised:
        return losses
    between = ((real + fake) / 2).detach().requires_grad_()
    (slope,) = torch.autograd.grad(model.score(between).sum(), between, create_graph=True)
    return losses + (slope.norm(dim=1) - 1).square()


def generator_loss(model, batch):
    """The second term compares the samples, so it has to see them all."""
    fake = model.generator(batch[2])
    return softplus(-model.score(fake)).mean() + (fake.mean(0) - batch[0].mean(0)).square().sum()


class Gan(evenstep.Task):
    def step(self, step):
        step.backward(lambda *both: critic_loss(*both, step.number % 2), only=["critic", "head"])
        step.update()
        step.backward(generator_loss, only="generator")
        step.update()


def plain_gan():
    numbers = iter(range(STEPS))

    def take(model, batch, optimizer):
        critic = [*model.critic.parameters(), *model.head.parameters()]
        loss = descend(critic_loss(model, batch, next(numbers) % 2).mean(), optimizer, critic)
        descend(generator_loss(model, batch), optimizer, model.generator.parameters())
        return loss

    return Plain(take)


# SAM, with two losses in its second gradient, and weights that are clipped after the update.


def decay(model, batch):
    return 0.01 * sum(p.square().sum() for p in model.critic.parameters()).expand(len(batch[0]))


class Sam(evenstep.Task):
    def loss(self, output, batch):
        return cross_entropy(output, batch[1], reduction="none")

    def step(self, step):
        step.backward()
        used = [p for p in step.model.parameters() if p.grad is not None]
        norm = torch.cat([p.grad.flatten() for p in used]).norm().item()
        moves = [0.05 * p.grad / norm for p in used]
        with torch.no_grad():
            torch._foreach_add_(used, moves)
            step.model.zero_grad()
        step.backward()
        step.backward(decay)
        with torch.no_grad():
            torch._foreach_sub_(used, moves)
        step.update()
        step.model.head.weight.data.clamp_(-0.25, 0.25)


def plain_sam():
    def take(model, batch, optimizer):
        used = [*model.critic.parameters(), *model.head.parameters()]
        loss = cross_entropy(model(batch[0]), batch[1])
        ascent = torch.autograd.grad(loss, used)
        length = sum(g.square().sum() for g in ascent).sqrt()
        before = [p.detach().clone() for p in used]
        for p, g in zip(used, ascent, strict=True):
            p.data += 0.05 * g / length
        optimizer.zero_grad()
        (cross_entropy(model(batch[0]), batch[1]) + decay(model, batch)[0]).backward()
        for p, values in zip(used, before, strict=True):
            p.data = values
        optimizer.step()
        model.head.weight.data.clamp_(-0.25, 0.25)
        return loss

    return Plain(take)


# InfoNCE, with a learnt temperature, a running centre and a frozen teacher.


def info_nce(first, second, scale, reduction="mean"):
    logits = normalize(first) @ normalize(second).T * scale
    return cross_entropy(logits, torch.arange(len(logits)), reduction=reduction)


def teacher():
    layer = nn.Linear(4, 3).requires_grad_(False)
    layer.weight.copy_(torch.arange(12).view(3, 4).sin())
    layer.bias.zero_()
    return layer


class Contrastive(evenstep.Task):
    def __init__(self, reduction="mean"):
        super().__init__()
        self.log_scale, self.teacher = nn.Parameter(torch.ones(())), teacher()
        self.register_buffer("centre", torch.zeros(3))
        self.reduction = reduction

    def forward(self, model, batch):
        x, _, noise = batch
        return {
            "own": model(x + noise / 10),
            "taught": self.teacher(x),
            "shift": model.head.bias * 2,
        }

    def loss(self, output, batch):
        taught = output["taught"] - self.centre + output["shift"]
        if self.training:
            self.centre.lerp_(output["taught"].mean(0), 0.5)
        return info_nce(output["own"], taught, self.log_scale.exp(), self.reduction)

    def metrics(self, output, batch):
        nearest = (output["own"] @ output["taught"].T).argmax(1)
        return {"retrieved": nearest == torch.arange(len(nearest))}


def plain_contrastive():
    log_scale, centre = nn.Parameter(torch.ones((), dtype=torch.float64)), torch.zeros(3).double()
    frozen = teacher().double()

    def views(model, batch):
        x, _, noise = batch
        return model(x + noise / 10), frozen(x) - centre + model.head.bias * 2

    def take(model, batch, optimizer):
        loss = info_nce(*views(model, batch), log_scale.exp())
        centre.lerp_(frozen(batch[0]).mean(0), 0.5)
        return descend(loss, optimizer)

    plain = Plain(take, log_scale)
    val = tensors(17)
    own, taught = views(plain.model, val)
    hits = (own @ frozen(val[0]).T).argmax(1) == torch.arange(17)
    loss = info_nce(own, taught, log_scale.exp())
    plain.metrics = {"val/loss": loss.item(), "val/retrieved": hits.double().mean().item()}
    return plain


class StackedViews(evenstep.Task):
    """Both views go through the model as one batch, so the output has no row for each sample."""

    def forward(self, model, batch):
        return model(torch.cat([batch[0], batch[0] + batch[2]]))

    def loss(self, output, batch):
        return info_nce(*output.chunk(2), 2.0)


def plain_stacked_views():
    def loss(model, batch):
        return info_nce(model(batch[0]), model(batch[0] + batch[2]), 2.0)

    plain = Plain(lambda model, batch, optimizer: descend(loss(model, batch), optimizer))
    plain.metrics = {"val/loss": loss(plain.model, tensors(17)).item()}
    return plain


# A loss on the model's derivative, as in physics-informed networks, on samples without targets.


def residual(model, x):
    x = x.clone().requires_grad_()
    (slope,) = torch.autograd.grad(model.score(x).sum(), x, create_graph=True)
    return (slope - x).square()


class Physics(evenstep.Task):
    def forward(self, model, batch):
        return residual(model, batch)


def plain_physics():
    plain = Plain(lambda model, batch, opt: descend(residual(model, batch[0]).mean(), opt))
    plain.metrics = {"val/loss": residual(plain.model, tensors(17)[0]).mean().item()}
    return plain


# Class weights, as a mean of torch's.

WEIGHTS = 1.0, 4.0, 10.0


def weighted(output, target):
    return cross_entropy(output, target, torch.tensor(WEIGHTS))


class WeightedDicts(evenstep.Task):
    def forward(self, model, batch):
        return model(batch["x"]).T  # The samples come second.

    def loss(self, output, batch):
        assert len(batch["name"]) == len(batch["x"]) == output.shape[1]
        return weighted(output.T, batch["labels"])


def plain_weighted():
    def loss(model, batch):
        return cross_entropy(model(batch[0]), batch[1], torch.tensor(WEIGHTS).double())

    plain = Plain(lambda model, batch, optimizer: descend(loss(model, batch), optimizer))
    plain.metrics = {"val/loss": loss(plain.model, tensors(17)).item()}
    return plain


def unreduced_info_nce(output, target):
    return info_nce(output, output.roll(1, 1), 2.0, "none")


def plain_unreduced():
    def loss(model, batch):
        return unreduced_info_nce(model(batch[0]), None).mean()

    plain = Plain(lambda model, batch, optimizer: descend(loss(model, batch), optimizer))
    plain.metrics = {"val/loss": loss(plain.model, tensors(17)).item()}
    return plain


# Losses that compare samples only from some step on, or that keep values between passes.


class Ramped(evenstep.Task):
    def __init__(self):
        super().__init__()
        self.ramp = 0.0

    def loss(self, output, batch):
        return ramped(output, batch[1], self.ramp)

    def step(self, step):
        self.ramp = float(step.number >= 2)
        super().step(step)


def ramped(output, target, ramp):
    spread = (output - output.mean(0)).square().sum(1)
    return cross_entropy(output, target, reduction="none") + ramp * spread


def plain_ramped():
    ramps = (float(number >= 2) for number in range(STEPS))
    return Plain(lambda m, batch, o: descend(ramped(m(batch[0]), batch[1], next(ramps)).mean(), o))


class Reusing(evenstep.Task):
    """Its second loss takes what the first has generated, as pix2pix does."""

    def step(self, step):
        kept = {}

        def first(model, batch):
            kept["fake"] = model.generator(batch[2]).detach()
            return (model.generator(batch[2]) - batch[0]).square()

        step.backward(first)
        step.backward(lambda model, batch: model.score(kept["fake"] - batch[0]).square())
        step.update()


def plain_reusing():
    def take(model, batch, optimizer):
        fake = model.generator(batch[2])
        loss = (fake - batch[0]).square().mean()
        descend(loss + model.score(fake.detach() - batch[0]).square().mean(), optimizer)
        return loss

    return Plain(take)


class Momentum(evenstep.Task):
    """As in MoCo, `forward` moves a key encoder by assigning to `.data`, and `loss` keeps keys."""

    def __init__(self):
        super().__init__()
        self.register_buffer("queue", torch.ones(2, 4))

    def forward(self, model, batch):
        with torch.no_grad():
            for key, query in zip(
                model.generator.parameters(), model.critic.parameters(), strict=False
            ):
                key.data = 0.5 * key.data + 0.5 * query.data
            keys = model.generator(batch[0] + batch[2])
        return model.critic(batch[0]), keys

    def loss(self, output, batch):
        queries, keys = output
        loss = info_nce(queries, torch.cat([keys, self.queue]), 2.0)
        self.queue = keys[:2]
        return loss


def plain_momentum():
    task = Momentum().double()
    return Plain(lambda model, batch, o: descend(task.loss(task(model, batch), batch), o))


class Adversarial(evenstep.Task):
    """It takes a gradient within its forward pass, also in evaluation."""

    def forward(self, model, batch):
        with torch.enable_grad():
            x = batch[0].clone().requires_grad_()
            (slope,) = torch.autograd.grad(model.score(x).sum(), x)
        return cross_entropy(model(batch[0] + slope / 10), batch[1], reduction="none")


def plain_adversarial():
    return Plain(lambda model, batch, o: descend(Adversarial()(model, batch).mean(), o))
