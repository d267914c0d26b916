import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

_ROTARY_BASE = 10_000.0


class Attention(nn.Module):
    def __init__(
        self, width: int, heads: int, kv_heads: int, rotary: bool, dropout: float, bias: bool
    ) -> None:
        super().__init__()
        self.head_width = width // heads
        self.query = nn.Linear(width, width, bias)
        self.key = nn.Linear(width, kv_heads * self.head_width, bias)
        self.value = nn.Linear(width, kv_heads * self.head_width, bias)
        self.attend = Attend(rotary, dropout)
        self.out = nn.Linear(width, width, bias)

    def forward(self, x: Tensor) -> Tensor:
        # The number of heads is left open, since tensor parallel gives each device only some.
        query, key, value = (
            projection(x).unflatten(-1, (-1, self.head_width)).transpose(1, 2)
            for projection in (self.query, self.key, self.value)
        )
        output: Tensor = self.out(self.attend(query, key, value).transpose(1, 2).flatten(2))
        return output


class Attend(nn.Module):
    """All of attention that depends on positions. Tensors are `[batch, heads, length, width]`."""

    def __init__(self, rotary: bool, dropout: float) -> None:
        super().__init__()
        self.rotary, self.dropout = rotary, dropout

    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if self.rotary:
            cos, sin = _rotations(query)
            query, key = (_rotate(x, cos, sin) for x in (query, key))
        if query.is_cpu and query.dtype in (torch.bfloat16, torch.float16):
            # The CPU's kernel for the backward pass takes five times as long in 16 bits.
            with torch.autocast("cpu", enabled=False):
                return self._attend(query.float(), key.float(), value.float()).to(query.dtype)
        return self._attend(query, key, value)

    def _attend(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return scaled_dot_product_attention(
            query,
            key,
            value,
            dropout_p=self.dropout if self.training else 0.0,
            is_causal=True,
            enable_gqa=key.shape[1] != query.shape[1],
        )


def _rotations(like: Tensor) -> tuple[Tensor, Tensor]:
    """Not a buffer, which 16-bit weights would round until far positions are the same."""
    length, width = like.shape[-2:]
    exact = torch.promote_types(like.dtype, torch.float32)
    speeds = _ROTARY_BASE ** -(torch.arange(0, width, 2, dtype=exact, device=like.device) / width)
    angles = torch.arange(length, dtype=exact, device=like.device)[:, None] * speeds
    return angles.cos().to(like.dtype), angles.sin().to(like.dtype)


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)
