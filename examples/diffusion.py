"""A diffusion model that draws a given digit, with the average of its weights.

It predicts the velocity (Salimans and Ho 2022): noise is a rotation from the image, at angle 0, to
pure noise, at a right angle. Sampling turns it back in small steps, as DDIM does.
"""

import torch
from torch import nn

import evenstep


class Denoiser(nn.Module):
    def __init__(self, width=192, depth=3):
        super().__init__()
        self.pixels, self.time = nn.Linear(64, width), nn.Linear(16, width)
        self.digit, self.head = nn.Embedding(10, width), nn.Linear(width, 64)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(width), nn.SiLU(), nn.Linear(width, width))
            for _ in range(depth)
        )
        self.register_buffer("frequencies", 2 * torch.arange(16.0))

    def forward(self, noisy, angle, digits):
        x = self.pixels(noisy) + self.time((angle * self.frequencies).cos()) + self.digit(digits)
        for block in self.blocks:
            x = x + block(x)
        return self.head(x)

    @torch.no_grad()
    def sample(self, digits, steps=50):
        x = torch.randn(len(digits), 64).to(self.head.weight)
        turn = x.new_tensor(torch.pi / 2 / steps)
        for left in range(steps, 0, -1):
            x = turn.cos() * x - turn.sin() * self(x, left * turn, digits.to(x.device))
        return (x.clamp(-1, 1) + 1) / 2


class Diffusion(evenstep.Task):
    def forward(self, model, batch):
        images, digits = 2 * batch[0] - 1, batch[1]
        noise, angle = torch.randn_like(images), torch.pi / 2 * torch.rand_like(images[:, :1])
        noisy = angle.cos() * images + angle.sin() * noise
        velocity = angle.cos() * noise - angle.sin() * images
        return (model(noisy, angle, digits) - velocity).square().mean(1)


class Samples(evenstep.Callback):
    def after_eval(self, run, metrics):
        with run.averaged_weights():
            ink = run.model.sample(torch.arange(10).repeat(10)).view(-1, 1, 8, 8)
        run.log("samples", evenstep.Image(1 - ink, caption="0 to 9 in each row"))
