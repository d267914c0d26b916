"""A variational autoencoder (Kingma and Welling 2014): a loss of two terms, without targets."""

import torch
from torch import nn
from torch.distributions import Normal, kl_divergence
from torch.nn.functional import binary_cross_entropy_with_logits, softplus

import evenstep


class Vae(nn.Module):
    def __init__(self, latents=8, width=128):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(64, width), nn.SiLU(), nn.Linear(width, 2 * latents))
        self.decoder = nn.Sequential(nn.Linear(latents, width), nn.SiLU(), nn.Linear(width, 64))

    def forward(self, images):
        mean, spread = self.encoder(images).chunk(2, dim=1)
        deviation = softplus(spread)
        return self.decoder(mean + deviation * torch.randn_like(mean)), mean, deviation


class Elbo(evenstep.Task):
    def __init__(self, beta=1.0):
        super().__init__()
        self.beta = beta

    def loss(self, output, batch):
        terms = self.metrics(output, batch)
        return terms["reconstruction"] + self.beta * terms["kl"]

    def metrics(self, output, batch):
        (logits, mean, deviation), (images, _) = output, batch
        errors = binary_cross_entropy_with_logits(logits, images, reduction="none")
        kl = kl_divergence(Normal(mean, deviation), Normal(0, 1))
        return {"reconstruction": errors.sum(1), "kl": kl.sum(1)}
