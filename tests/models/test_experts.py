import math

import pytest
import torch
from torch.nn.functional import gelu, silu

from evenstep.models.gpt import GPT, Experts, Mixture, Router
from evenstep.side_outputs import SideOutputs
from tests.support.layouts import MOE


def by_hand(mixture, sequence, top_k, factor):
    """One token and one expert at a time."""
    experts, count = mixture.experts, len(mixture.experts.up)
    capacity = math.ceil(top_k * len(sequence) * factor / count) if factor else math.inf
    odds = (sequence @ mixture.scores.weight.T).softmax(-1)
    asked, dropped, outputs = [0] * count, 0, torch.zeros_like(sequence)
    for position, x in enumerate(sequence):
        chosen = sorted(range(count), key=lambda e: -odds[position, e])[:top_k]
        for e in chosen:
            asked[e] += 1
            if asked[e] > capacity:
                dropped += 1
                continue
            up = experts.up[e] @ x
            inner = gelu(up) if experts.gate is None else silu(experts.gate[e] @ x) * up
            gate = odds[position, e] / (odds[position, chosen].sum() if top_k > 1 else 1)
            outputs[position] += gate * experts.out[e] @ inner
    shares = torch.tensor(asked, dtype=torch.float64) / sum(asked)
    return (
        outputs,
        count * (shares * odds.mean(0)).sum(),
        count * shares.max().item(),
        dropped / sum(asked),
    )


@pytest.mark.parametrize(
    ("top_k", "factor", "gated"), [(1, 1.0, False), (2, 0.75, True), (3, None, False)]
)
@torch.no_grad()
def test_each_sequence_is_routed_as_by_hand(top_k, factor, gated):
    torch.manual_seed(0)
    mixture = Mixture(Experts(4, 6, 5, gated), Router(top_k, factor, aux_loss=0.1)).double()
    for parameter in mixture.parameters():
        parameter.normal_()
    batch = torch.randn(3, 9, 6, dtype=torch.float64)
    with SideOutputs(3) as side:
        output = mixture(batch)
    outputs, losses, loads, drops = zip(
        *(by_hand(mixture, s, top_k, factor) for s in batch), strict=True
    )
    torch.testing.assert_close(output, torch.stack(outputs))
    torch.testing.assert_close(side.losses, [0.1 * torch.stack(losses)])
    metrics = {name: values.tolist() for name, values in side.metrics}
    assert metrics == {"expert_load": pytest.approx(loads), "drop_rate": pytest.approx(drops)}
    assert (max(drops) > 0) == (factor is not None)


def test_no_token_depends_on_a_later_one_although_experts_overflow():
    torch.manual_seed(0)
    model = GPT(11, 12, layers=2, width=8, experts=4, capacity_factor=0.5).double()
    tokens = torch.randint(11, (8, 12))
    changed = torch.cat([tokens[:, :6], torch.randint(11, (8, 6))], dim=1)
    torch.testing.assert_close(model(tokens)[:, :6], model(changed)[:, :6])


def test_load_drops_and_the_auxiliary_loss_are_logged(single):
    (first, *_) = single(MOE).rows("train/loss")
    assert first["train/loss"] == pytest.approx(math.log(11), rel=0.05)
    assert first["train/aux_loss"] == pytest.approx(2 * 0.1, rel=0.1)
    assert 1 < first["train/expert_load"] <= 2
    assert 0 < first["train/drop_rate"] < 0.5
