"""SimCLR (Chen et al. 2020): a loss that compares all samples of the global batch."""

import torch
from torch import nn
from torch.nn.functional import affine_grid, cross_entropy, grid_sample, normalize

import evenstep


class Encoder(nn.Module):
    def __init__(self, width=128, features=32):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(64, width), nn.ReLU(), nn.Linear(width, width))
        self.projection = nn.Sequential(nn.ReLU(), nn.Linear(width, features))

    def forward(self, images):
        return normalize(self.projection(self.body(images)))


def distort(images, strength=0.15):
    """Shifts, turns and stretches each image in its own way, and adds noise."""
    images = images.view(-1, 1, 8, 8)
    warp = torch.eye(2, 3).to(images) + strength * torch.randn(len(images), 2, 3).to(images)
    grid = affine_grid(warp, images.shape, align_corners=False)
    warped = grid_sample(images, grid, align_corners=False).flatten(1)
    return warped + strength * torch.randn_like(warped)


class SimClr(evenstep.Task):
    def __init__(self, temperature=0.3):
        super().__init__()
        self.temperature = temperature

    def forward(self, model, batch):
        return model(distort(batch[0])), model(distort(batch[0]))

    def loss(self, output, batch):
        """Each view must find its twin among all others, whichever device has computed them."""
        views = torch.cat(output)
        logits = (views @ views.T / self.temperature).fill_diagonal_(-torch.inf)
        twins = torch.arange(len(views), device=views.device).roll(len(views) // 2)
        return cross_entropy(logits, twins)

    def metrics(self, output, batch):
        """Whether the nearest other image shows the same digit. Training sees no labels."""
        nearest = (output[0] @ output[0].T).fill_diagonal_(-torch.inf).argmax(1)
        return {"neighbour_accuracy": batch[1][nearest] == batch[1]}
