"""Random numbers on a device other than the CPU."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch
from torch import nn
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import set_checkpoint_early_stop

from evenstep.engine.draws import explicit_attention, intercepted
from evenstep.parallel.activations import recompute
from tests.engine.test_draws import Counter

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")


def forked(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(function, *arguments).result()


def gradients(how):
    from tests.support.fake_device import DEVICE, GENERATOR, device_noise

    class Block(nn.Linear):
        def forward(self, *, hidden):
            return super().forward(hidden * (device_noise(hidden) < 0.5)).tanh()

    torch.manual_seed(0)
    GENERATOR.manual_seed(0)
    block, hidden = Block(4, 4).to(DEVICE), torch.randn(8, 4).to(DEVICE)
    if how != "none":
        recompute(block, {"": block}, selective=how == "selective")
    # Autograd has no thread for this device if an earlier test has gone backward.
    torch.autograd.set_multithreading_enabled(False)
    with set_checkpoint_early_stop(False):  # It raises, which a device in Python cannot survive.
        block(hidden=hidden).sum().backward()
    return block.weight.grad.tolist()


def test_a_block_that_is_called_by_keyword_is_recomputed_with_the_same_masks():
    plain, *others = (forked(gradients, how) for how in ("none", "full", "selective"))
    assert others == [plain, plain]


def drawn_on_both():
    from tests.support.fake_device import DEVICE

    # The CPU stands in for a GPU here, as the fake device has no fused attention.
    aten = torch.library.Library("aten", "IMPL")
    found, x = [], torch.randn(3, 2, 5, 4, dtype=torch.float64)
    for here in (x, x.to(DEVICE)):
        with intercepted(Counter()):
            dropped = (
                torch.native_dropout(here, 0.3, True)[0] if found else torch.dropout(x, 0.3, True)
            )
            attended = scaled_dot_product_attention(x, x, x, dropout_p=0.3, is_causal=True)
            found.append([t.cpu() for t in (dropped, torch.randn_like(here), attended)])
        if len(found) == 1:
            aten.impl("scaled_dot_product_attention", explicit_attention, "AutogradCPU")
    torch.testing.assert_close(*found, rtol=1e-12, atol=1e-12)


def test_a_device_draws_what_the_cpu_does():
    forked(drawn_on_both)
