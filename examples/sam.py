"""Does sharpness-aware minimization (Foret et al. 2021) find flatter minima? An optimizer study."""

import torch
from torch.nn.functional import cross_entropy
from torch.nn.utils import get_total_norm

import evenstep


class Sam(evenstep.Task):
    """Any optimizer, with the gradient from a point `rho` further uphill."""

    def __init__(self, rho=0.1):
        super().__init__()
        self.rho = rho

    def loss(self, output, batch):
        return cross_entropy(output, batch[1], reduction="none")

    def metrics(self, output, batch):
        return {"accuracy": output.argmax(1) == batch[1]}

    def step(self, step):
        step.backward()
        weights = list(step.model.parameters())
        originals = [weight.detach().clone() for weight in weights]
        scale = self.rho / (get_total_norm([weight.grad for weight in weights]) + 1e-12)
        assign(weights, [weight + scale * weight.grad for weight in weights])
        step.model.zero_grad()
        step.backward()
        assign(weights, originals)
        step.update()


@torch.no_grad()
def assign(weights, values):
    for weight, value in zip(weights, values, strict=True):
        weight.copy_(value)


class Sharpness(evenstep.Callback):
    """Logs the largest eigenvalue of the training loss's Hessian, by power iteration."""

    def __init__(self, iterations=20):
        self.iterations = iterations

    def after_eval(self, run, metrics):
        images, digits = map(torch.cat, zip(*run.batches("train"), strict=True))
        weights = list(run.model.parameters())
        loss = cross_entropy(run.model(images), digits)
        gradient = torch.autograd.grad(loss, weights, create_graph=True)
        product = [torch.randn_like(weight) for weight in weights]
        for _ in range(self.iterations):
            length = get_total_norm(product)
            direction = [part / length for part in product]
            product = torch.autograd.grad(gradient, weights, direction, retain_graph=True)
        run.log("sharpness", get_total_norm(product))
