"""The two workloads, with the values of their files in conf/experiment/."""

import math
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Recipe:
    name: str
    batch_size: int
    log_every: int
    lr: float = 1e-3
    betas: tuple[float, float] = (0.9, 0.999)
    weight_decay: float = 0.01
    clip_norm: float = 1.0
    drop_last: bool = False
    warmup: int = 0
    final_lr_share: float = 1.0
    dropout: float = 0.0

    def lr_share(self, step: int, steps: int) -> float:
        """A linear warm-up, and then a cosine."""
        if step < self.warmup:
            return step / self.warmup
        done = (step - self.warmup) / max(1, steps - self.warmup)
        return self.final_lr_share + (1 - self.final_lr_share) * (1 + math.cos(math.pi * done)) / 2

    @property
    def label(self) -> str:
        return f"{self.name} with dropout" if self.dropout else self.name

    @property
    def is_scheduled(self) -> bool:
        return self.warmup > 0 or self.final_lr_share != 1


FASHION_MLP = Recipe("fashion_mlp", batch_size=128, log_every=100)
SHAKESPEARE = Recipe(
    "shakespeare",
    batch_size=12,
    log_every=50,
    betas=(0.9, 0.99),
    weight_decay=0.1,
    drop_last=True,
    warmup=100,
    final_lr_share=0.1,
)
MLP_WITH_DROPOUT = replace(FASHION_MLP, dropout=0.1)
GPT_WITH_DROPOUT = replace(SHAKESPEARE, dropout=0.1)
RECIPES = {
    recipe.label: recipe
    for recipe in (FASHION_MLP, SHAKESPEARE, MLP_WITH_DROPOUT, GPT_WITH_DROPOUT)
}
