"""A mixture of experts. Each sequence is routed alone, so its neighbours in a batch have no say."""

import math
from fractions import Fraction

import torch
from torch import Tensor, nn
from torch.nn.functional import gelu, linear, silu

from evenstep.side_outputs import add_loss, add_metric


class Router(nn.Module):
    def __init__(self, top_k: int, capacity_factor: float | None, aux_loss: float) -> None:
        super().__init__()
        self.top_k, self.capacity_factor, self.aux_loss = top_k, capacity_factor, aux_loss

    def forward(self, scores: Tensor) -> tuple[Tensor, Tensor]:
        """From `[batch, length, experts]` to gates and choices, each `[batch, length, top_k]`.

        A choice that finds its expert full becomes the number of experts.
        """
        _, length, experts = scores.shape
        odds = scores.softmax(-1, dtype=torch.promote_types(scores.dtype, torch.float32))
        gates, choices = odds.topk(self.top_k)
        if self.top_k > 1:  # A single gate would become 1, and teach the router nothing.
            gates = gates / gates.sum(-1, keepdim=True)

        # Experts fill up in the order of the tokens, so that no token depends on a later one.
        queues = torch.zeros_like(scores, dtype=torch.long).scatter(-1, choices, 1).cumsum(1)
        is_dropped = queues.gather(-1, choices) > self._capacity(length, experts)
        loads = queues[:, -1].to(odds.dtype) * experts / (length * self.top_k)
        add_loss(self.aux_loss * (loads * odds.mean(1)).sum(-1))
        add_metric("expert_load", loads.amax(-1))
        add_metric("drop_rate", is_dropped.to(odds.dtype).mean((1, 2)))
        return gates, choices.masked_fill(is_dropped, experts)

    def _capacity(self, length: int, experts: int) -> int:
        if self.capacity_factor is None:
            return length
        exact = Fraction(repr(self.capacity_factor)) * self.top_k * length / experts
        return min(length, math.ceil(exact))


class Experts(nn.Module):
    """Feed-forward networks without biases, stacked along the first dimension."""

    def __init__(self, count: int, width: int, inner: int, gated: bool) -> None:
        super().__init__()
        self.gate = nn.Parameter(torch.empty(count, inner, width)) if gated else None
        self.up = nn.Parameter(torch.empty(count, inner, width))
        self.out = nn.Parameter(torch.empty(count, width, inner))

    def forward(self, rows: Tensor, counts: list[int]) -> Tensor:
        """The rows are sorted by expert, and `counts` says how many each has."""
        gates = [None] * len(counts) if self.gate is None else self.gate.unbind()
        outputs = []
        for x, gate, up, out in zip(rows.split(counts), gates, self.up, self.out, strict=True):
            inner = gelu(linear(x, up)) if gate is None else silu(linear(x, gate)) * linear(x, up)
            outputs.append(linear(inner, out))
        return torch.cat(outputs)


class Mixture(nn.Module):
    def __init__(self, experts: Experts, router: Router) -> None:
        super().__init__()
        count, _, width = experts.up.shape
        self.scores = nn.Linear(width, count, bias=False)
        self.router, self.experts = router, experts

    def forward(self, x: Tensor) -> Tensor:
        gates, choices = self.router(self.scores(x))
        counts = _count(choices.flatten(), self.scores.out_features)
        kept = choices.flatten().argsort(stable=True)[: sum(counts)]
        rows = x.unsqueeze(2).expand(*gates.shape, -1).flatten(0, 2)
        answers = self.experts(rows.index_select(0, kept), counts)
        answers = answers.new_zeros(rows.shape).index_copy(0, kept, answers)
        mixed: Tensor = (answers.view(*gates.shape, -1) * gates.unsqueeze(-1)).sum(2)
        return mixed.to(answers.dtype)


def _count(choices: Tensor, experts: int) -> list[int]:
    if choices.untyped_storage().device.type == "meta":
        # Memory is planned on tensors without values, for an even load.
        return [(len(choices) + expert) // experts for expert in range(experts)]
    return choices.bincount(minlength=experts)[:experts].tolist()
