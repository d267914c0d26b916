"""Going on from a prompt, one token at a time."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from evenstep.data.text.recipe import Recipe
from evenstep.data.text.tokenizers import Tokens
from evenstep.tasks.outputs import prediction_in


@dataclass(frozen=True)
class Sampling:
    max_tokens: int = 200
    temperature: float = 0.0
    seed: int = 0


@torch.no_grad()
def generate(
    model: nn.Module, prompt: Tokens, recipe: Recipe, sampling: Sampling, device: torch.device
) -> str:
    """The model sees as many of the last tokens as its config allows, or as it did in training."""
    context = getattr(getattr(model, "config", None), "max_position_embeddings", recipe.context)
    tokenizer, tokens = recipe.tokenizer, list(map(int, prompt))
    generator, cache = torch.Generator().manual_seed(sampling.seed), None
    for _ in range(sampling.max_tokens):
        window = torch.tensor([tokens[-context:]], device=device)
        logits, cache = _next_logits(model, window, cache if len(tokens) <= context else None)
        logits = logits[: tokenizer.size].float().cpu()
        if sampling.temperature:
            odds = ((logits - logits.max()) / sampling.temperature).softmax(-1)
            token = int(torch.multinomial(odds, 1, generator=generator))
        else:
            token = int(logits.argmax())
        if token == tokenizer.end:
            break
        tokens.append(token)
    # A tokenizer may drop the space that a text starts with.
    before, whole = tokenizer.decode(tokens[: len(prompt)]), tokenizer.decode(tokens)
    text = (
        whole[len(before) :]
        if whole.startswith(before)
        else tokenizer.decode(tokens[len(prompt) :])
    )
    return text.strip() if recipe.form.kind == "chat" else text


def _next_logits(model: nn.Module, window: Tensor, cache: Any) -> tuple[Tensor, Any]:
    if not hasattr(model, "prepare_inputs_for_generation"):
        return prediction_in(model(window))[0, -1], None
    # Hugging Face's models can keep the keys and values of the earlier tokens.
    output = model(
        window if cache is None else window[:, -1:], past_key_values=cache, use_cache=True
    )
    return output.logits[0, -1], getattr(output, "past_key_values", None)
