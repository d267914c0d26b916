"""A decoder-only transformer: GPT-2 by default, and with its options Llama or Mixtral."""

import math
from collections.abc import Callable
from functools import partial

from torch import Tensor, nn
from torch.nn.functional import gelu, silu

from evenstep.models.attention import Attention
from evenstep.models.experts import Experts, Mixture, Router

_INIT_STD = 0.02


class Tokens(nn.Embedding):
    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input.long())


class AddPositions(nn.Embedding):
    def forward(self, input: Tensor) -> Tensor:
        return input + self.weight[: input.shape[1]]


class FeedForward(nn.Module):
    def __init__(self, width: int, inner: int, gated: bool, bias: bool) -> None:
        super().__init__()
        self.gate = nn.Linear(width, inner, bias) if gated else None
        self.up = nn.Linear(width, inner, bias)
        self.out = nn.Linear(inner, width, bias)

    def forward(self, x: Tensor) -> Tensor:
        inner = gelu(self.up(x)) if self.gate is None else silu(self.gate(x)) * self.up(x)
        output: Tensor = self.out(inner)
        return output


class Block(nn.Module):
    def __init__(
        self,
        norm: Callable[[], nn.Module],
        attention: Attention,
        feed_forward: nn.Module,
        dropout: float,
    ) -> None:
        super().__init__()
        self.attention_norm, self.attention = norm(), attention
        self.feed_forward_norm, self.feed_forward = norm(), feed_forward
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.dropout(self.attention(self.attention_norm(x)))
        output: Tensor = x + self.dropout(self.feed_forward(self.feed_forward_norm(x)))
        return output


class GPT(nn.Module):
    def __init__(
        self,
        vocabulary: int,
        context: int,
        layers: int = 4,
        heads: int = 4,
        width: int = 128,
        dropout: float = 0.0,
        bias: bool = False,
        tie_embeddings: bool = True,
        positions: str = "learned",
        norm: str = "layer",
        feed_forward: str = "gelu",
        feed_forward_width: int | None = None,
        kv_heads: int | None = None,
        experts: int = 1,
        top_k: int = 2,
        capacity_factor: float | None = 1.25,
        aux_loss: float = 0.01,
        embedding_std: float = _INIT_STD,
        zero_init: bool = False,
    ) -> None:
        super().__init__()
        rotary, gated = positions == "rotary", feed_forward == "swiglu"
        inner = feed_forward_width or 4 * width
        make_norm: Callable[[], nn.Module] = partial(nn.LayerNorm, width, bias=bias)
        if norm == "rms":
            make_norm = partial(nn.RMSNorm, width, eps=1e-5)

        def make_block() -> Block:
            attention = Attention(width, heads, kv_heads or heads, rotary, dropout, bias)
            if experts == 1:
                return Block(make_norm, attention, FeedForward(width, inner, gated, bias), dropout)
            router = Router(top_k, capacity_factor, aux_loss)
            mixture = Mixture(Experts(experts, width, inner, gated), router)
            return Block(make_norm, attention, mixture, dropout)

        self._embedding_std, self._zero_init = embedding_std, zero_init
        self._is_tied = tie_embeddings
        self.tokens = Tokens(vocabulary, width)
        self.positions = nn.Identity() if rotary else AddPositions(context, width)
        self.dropout = nn.Dropout(dropout)
        self.blocks = nn.ModuleList(make_block() for _ in range(layers))
        self.norm = make_norm()
        self.head = nn.Linear(width, vocabulary, bias=False)
        if tie_embeddings:
            self.head.weight = self.tokens.weight
        self.sharding_plan = _sharding_plan(heads, gated, has_experts=experts > 1)
        for name, parameter in self.named_parameters():
            if not parameter.is_meta:
                self.init_parameter(name, parameter)

    def init_parameter(self, name: str, values: Tensor) -> None:
        is_residual = name.removesuffix(".weight").endswith(".out")
        is_head = name == "head.weight" and not self._is_tied
        if name.endswith(".bias") or (self._zero_init and (is_residual or is_head)):
            nn.init.zeros_(values)
        elif values.ndim == 1:
            nn.init.ones_(values)
        elif name.startswith(("tokens.", "positions.")):
            nn.init.normal_(values, std=self._embedding_std)
        else:
            # Each block adds to the residual stream twice; this keeps the sum's variance level.
            scale = 1 / math.sqrt(2 * len(self.blocks)) if is_residual else 1
            nn.init.normal_(values, std=_INIT_STD * scale)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.dropout(self.positions(self.tokens(tokens)))
        for block in self.blocks:
            x = block(x)
        logits: Tensor = self.head(self.norm(x))
        return logits


def _sharding_plan(heads: int, gated: bool, has_experts: bool) -> dict[str, list[str] | int]:
    def in_blocks(owner: str, *names: str) -> list[str]:
        return [f"blocks.*.{owner}.{name}" for name in names]

    plan = {
        "before": ["tokens", "positions", "dropout"],
        "blocks": ["blocks.*"],
        "after": ["norm", "head"],
        "vocabulary": ["tokens", "head"],
        "columns": in_blocks("attention", "query", "key", "value"),
        "rows": in_blocks("attention", "out"),
        "attention": in_blocks("attention", "attend"),
    }
    if has_experts:
        plan["experts"] = in_blocks("feed_forward", "experts")
        plan["whole_sequence"] = in_blocks("feed_forward", "router")
    else:
        plan["columns"] += in_blocks("feed_forward", "up", *["gate"] * gated)
        plan["rows"] += in_blocks("feed_forward", "out")
    return {**plan, "heads": heads}
