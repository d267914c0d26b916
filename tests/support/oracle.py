"""Training as one would write it without Evenstep: one process, one batch, mean loss."""

import torch
from torch.nn.functional import cross_entropy

from tests.support import toys


def plain_loop(make_optimizer, steps=10, batch=12, clip=None, order=2.0, rate=None, **loss_options):
    torch.manual_seed(0)
    model = toys.Tagger().double()
    inputs, targets = toys.sequences()["train"].tensors
    optimizer = make_optimizer(model)
    batches = list(zip(inputs.split(batch), targets.split(batch), strict=True))
    losses, norms = [], []
    for step in range(steps):
        x, y = batches[step % len(batches)]
        for group in optimizer.param_groups if rate else ():
            group["lr"] = rate(step)
        loss = cross_entropy(model(x).flatten(0, 1), y.flatten(), **loss_options)
        model.zero_grad()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), clip or torch.inf, order)
        optimizer.step()
        losses.append(loss.item())
        norms.append(norm.item())
    return model, optimizer, losses, norms


def plain_metrics(model, split):
    inputs, targets = toys.sequences()[split].tensors
    logits, targets = model(inputs).flatten(0, 1), targets.flatten()
    hits = (logits.argmax(-1) == targets)[targets != -100]
    return {
        f"{split}/loss": cross_entropy(logits, targets).item(),
        f"{split}/accuracy": hits.double().mean().item(),
        f"{split}/count": len(inputs),
    }


def with_decay_on_matrices(model, decay):
    matrices = [p for p in model.parameters() if p.ndim > 1]
    vectors = [p for p in model.parameters() if p.ndim <= 1]
    return [{"params": matrices, "weight_decay": decay}, {"params": vectors, "weight_decay": 0.0}]
