"""Distillation (Hinton et al. 2015): a small model learns from a frozen teacher, without labels."""

import torch
from safetensors.torch import load_file
from torch import nn
from torch.nn.functional import kl_div

import evenstep


class Net(nn.Sequential):
    def __init__(self, width):
        super().__init__(nn.Linear(64, width), nn.ReLU(), nn.Linear(width, 10))


class Distillation(evenstep.Task):
    def __init__(self, teacher, weights, temperature=4.0, noise=0.2):
        super().__init__()
        teacher.load_state_dict(load_file(weights))
        self.teacher = teacher.requires_grad_(False).eval()
        self.temperature, self.noise = temperature, noise

    def forward(self, model, batch):
        images = batch[0]
        if self.training:  # The teacher can also tell what lies between the samples.
            images = images + self.noise * torch.randn_like(images)
        return model(images), self.teacher(images)

    def loss(self, output, batch):
        student, teacher = ((logits / self.temperature).log_softmax(1) for logits in output)
        divergence = kl_div(student, teacher, reduction="none", log_target=True).sum(1)
        return self.temperature**2 * divergence

    def metrics(self, output, batch):
        student, teacher = (logits.argmax(1) for logits in output)
        return {"accuracy": student == batch[1], "teacher_accuracy": teacher == batch[1]}
