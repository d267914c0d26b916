"""A GAN with the R1 gradient penalty (Mescheder et al. 2018): two updates in each step."""

import torch
from torch import nn
from torch.nn.functional import softplus

import evenstep


def mlp(inputs, width, outputs):
    first, second = nn.Linear(inputs, width), nn.Linear(width, width)
    return nn.Sequential(
        first, nn.LeakyReLU(0.2), second, nn.LeakyReLU(0.2), nn.Linear(width, outputs)
    )


class Gan(nn.Module):
    def __init__(self, latents=16, width=128):
        super().__init__()
        self.latents = latents
        self.generator = mlp(latents, width, 64).append(nn.Sigmoid())
        self.critic = mlp(64, width, 1)

    def sample(self, count):
        return self.generator(torch.randn(count, self.latents).to(self.generator[0].weight))


class Adversarial(evenstep.Task):
    """`forward` and `loss` are the critic's. Evaluation uses them too."""

    def __init__(self, penalty=0.1):
        super().__init__()
        self.penalty = penalty

    def forward(self, model, batch):
        real, fake = batch[0].detach().requires_grad_(), model.sample(len(batch[0]))
        score = model.critic(real)
        (slope,) = torch.autograd.grad(score.sum(), real, create_graph=True)
        return {"fake": fake, "margins": torch.cat([score, -model.critic(fake)], 1), "slope": slope}

    def loss(self, output, batch):
        return softplus(-output["margins"]).sum(1) + self.penalty * output["slope"].square().sum(1)

    def generator_loss(self, model, batch):
        return softplus(-model.critic(model.sample(len(batch[0]))))

    def step(self, step):
        step.backward(only="critic")
        step.update()
        step.backward(self.generator_loss, only="generator")
        step.update()

    def metrics(self, output, batch):
        """The energy distance, 0 for equal distributions. A scalar is taken on the whole split."""
        real, fake = batch[0], output["fake"]
        within = torch.pdist(real).mean() + torch.pdist(fake).mean()
        return {"distance": 2 * torch.cdist(real, fake).mean() - within}


class Samples(evenstep.Callback):
    @torch.no_grad()
    def after_eval(self, run, metrics):
        ink = run.model.sample(100).view(-1, 1, 8, 8)
        run.log("samples", evenstep.Image(1 - ink))
