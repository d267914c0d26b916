"""Tiny Shakespeare: public-domain text, as collected in karpathy/char-rnn, read as characters."""

import numpy as np
import torch
from torch.nn.functional import pad

from evenstep.config.decoding import decode
from evenstep.config.problem import Shakespeare
from evenstep.data.arrays import Arrays
from evenstep.data.codec import Loaded
from evenstep.data.download import PublicFiles
from evenstep.data.holdout import training_share
from evenstep.data.text.codec import TextCodec
from evenstep.data.text.forms import Form
from evenstep.data.text.recipe import Recipe
from evenstep.data.text.tokenizers import Characters
from evenstep.errors import UsageError
from evenstep.protocols import IGNORED_TARGET

FILES = PublicFiles(
    url="https://raw.githubusercontent.com/karpathy/char-rnn/master/data/tinyshakespeare",
    checksums={"input.txt": "86c4e6aa9db7c042ec79f339dcb96d42b0075e16b8fc2e86bf0ca57e2dc565ed"},
)


def load(settings: Shakespeare) -> Loaded:
    content, name = FILES.read(settings)["input.txt"], f"data.path={settings.path}"
    fix = "Save it as UTF-8, or read it with data=text and data.encoding"
    text = decode(content, name, fix).replace("\r\n", "\n")
    characters = np.frombuffer(text.encode("utf-32-le"), dtype="<u4")
    alphabet = np.unique(characters)
    tokens = torch.from_numpy(np.searchsorted(alphabet, characters))
    size = training_share(settings.holdout, len(tokens)) if text else 0
    if size <= settings.context:
        raise UsageError(
            f"data.context={settings.context}: the training text has only {size:,} characters. "
            "Lower it, or set data.path to a longer text."
        )
    parts = {"train": tokens[:size], "val": tokens[size:]}
    splits = {
        split: _windows(part, settings.context, len(alphabet)) for split, part in parts.items()
    }
    tokenizer = Characters("".join(map(chr, alphabet.tolist())), has_end=False)
    recipe = Recipe(Form("text", "text"), tokenizer, settings.context, pack=True)
    return Loaded(splits, TextCodec(recipe, trims=False))


def _windows(tokens: torch.Tensor, context: int, vocabulary: int) -> Arrays:
    """Cut the text into windows that do not overlap, so that an epoch sees each target once."""
    inputs, targets = tokens[:-1], tokens[1:]
    padding = (0, -len(inputs) % context)
    return Arrays(
        pad(inputs, padding).view(-1, context),
        pad(targets, padding, value=IGNORED_TARGET).view(-1, context),
        num_classes=vocabulary,
    )
