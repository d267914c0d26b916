"""The workloads' models, as a user would write them in plain torch."""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import dropout, scaled_dot_product_attention

CONTEXT, LAYERS, HEADS, WIDTH = 64, 4, 4, 128


def mlp(classes: int, rate: float) -> nn.Module:
    after = [nn.ReLU(), nn.Dropout(rate)] if rate else [nn.ReLU()]
    hidden = [nn.Linear(784, 256), *after, nn.Linear(256, 128), *after]
    return nn.Sequential(*hidden, nn.Linear(128, classes))


class Block(nn.Module):
    def __init__(self, rate: float) -> None:
        super().__init__()
        self.rate = rate
        self.attention_norm = nn.LayerNorm(WIDTH, bias=False)
        self.query_key_value = nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        self.attention_out = nn.Linear(WIDTH, WIDTH, bias=False)
        self.feed_forward_norm = nn.LayerNorm(WIDTH, bias=False)
        self.up = nn.Linear(WIDTH, 4 * WIDTH, bias=False)
        self.activation = nn.GELU()
        self.feed_forward_out = nn.Linear(4 * WIDTH, WIDTH, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        parts = self.query_key_value(self.attention_norm(x)).split(WIDTH, dim=2)
        query, key, value = (part.unflatten(2, (HEADS, -1)).transpose(1, 2) for part in parts)
        attended = scaled_dot_product_attention(query, key, value, None, self.rate, is_causal=True)
        x = x + dropout(self.attention_out(attended.transpose(1, 2).flatten(2)), self.rate)
        inner = self.activation(self.up(self.feed_forward_norm(x)))
        output: Tensor = x + dropout(self.feed_forward_out(inner), self.rate)
        return output


class GPT(nn.Module):
    def __init__(self, vocabulary: int, rate: float) -> None:
        super().__init__()
        self.rate = rate
        self.tokens = nn.Embedding(vocabulary, WIDTH)
        self.positions = nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.Sequential(*(Block(rate) for _ in range(LAYERS)))
        self.norm = nn.LayerNorm(WIDTH, bias=False)
        self.head = nn.Linear(WIDTH, vocabulary, bias=False)
        self.head.weight = self.tokens.weight
        for name, parameter in self.named_parameters():
            if parameter.ndim == 2:
                scale = 1 / math.sqrt(2 * LAYERS) if name.endswith("_out.weight") else 1
                nn.init.normal_(parameter, std=0.02 * scale)

    def forward(self, tokens: Tensor) -> Tensor:
        places = torch.arange(tokens.shape[1], device=tokens.device)
        x = dropout(self.tokens(tokens) + self.positions(places), self.rate)
        logits: Tensor = self.head(self.norm(self.blocks(x)))
        return logits
