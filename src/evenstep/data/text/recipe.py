"""From rows to documents of tokens, and from those to batches."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from evenstep.data.digests import Digests, of_texts, paired
from evenstep.data.text.forms import Form, Span
from evenstep.data.text.records import Chunk, Row
from evenstep.data.text.tokenizers import Tokenizer, Tokens
from evenstep.errors import UsageError
from evenstep.protocols import IGNORED_TARGET

Sample = tuple[Tokens, float]
"""Tokens, and a labelled text's class or value. A token that is not learnt is `~token`."""


class Document(NamedTuple):
    tokens: Tokens
    target: str | float = 0.0
    is_cut: bool = False


@dataclass(frozen=True)
class Recipe:
    form: Form
    tokenizer: Tokenizer
    context: int
    pack: bool

    @property
    def key(self) -> list[Any]:
        """All that decides the documents."""
        return [asdict(self.form), self.tokenizer.digest, None if self.pack else self.context]

    def documents(self, chunk: Chunk) -> list[Document]:
        form, tokenizer = self.form, self.tokenizer
        if not chunk.rows:
            return []
        if form.is_labelled:
            texts = tokenizer.framed([form.text_of(row) for row in chunk.rows], self.context)
            targets = map(form.target_of, chunk.rows)
            return [Document(t, value, cut) for (t, cut), value in zip(texts, targets, strict=True)]
        rows = [form.spans(row, tokenizer) for row in chunk.rows]
        encoded = iter(
            tokenizer.encode_joined([group for spans in rows for group in _groups(spans)])
        )
        return [self._joined([(span, next(encoded)) for span in spans], chunk) for spans in rows]

    def digests(self, chunk: Chunk) -> Digests:
        """Hashes the rows as they are written, whatever the tokenizer and the context."""
        pairs = [self._input_and_target(row) for row in chunk.rows]
        return paired(of_texts(pair[0] for pair in pairs), of_texts(pair[1] for pair in pairs))

    def _input_and_target(self, row: Row) -> tuple[str, str]:
        form = self.form
        if form.is_labelled:
            return form.text_of(row), str(form.target_of(row))
        if form.kind == "chat":
            turns = [(turn["role"], turn["content"]) for turn in form.messages_of(row)]
            return repr([turn for turn in turns if turn[0] != "assistant"]), repr(turns)
        first, *others = form.spans(row, self.tokenizer)
        return first.text, "".join(span.text for span in others)

    def opening(self) -> Tokens:
        """A chat template writes its own."""
        is_templated = self.form.kind == "chat" and self.tokenizer.has_chat_template
        return np.array(() if is_templated else self.tokenizer.start, np.int32)

    def _joined(self, spans: list[tuple[Span, Tokens]], chunk: Chunk) -> Document:
        parts = [~self.opening()] if chunk.opens else []
        for span, tokens in spans:
            parts.append(tokens if span.is_learnt else ~tokens)
            if span.then_end and chunk.closes and self.tokenizer.end is not None:
                parts.append(np.array([self.tokenizer.end], np.int32))
        tokens = np.concatenate(parts)
        is_cut = not self.pack and len(tokens) > self.context + 1
        return Document(tokens[: self.context + 1] if is_cut else tokens, is_cut=is_cut)


def _groups(spans: list[Span]) -> Iterator[list[str]]:
    """The texts up to each end token."""
    group: list[str] = []
    for span in spans:
        group.append(span.text)
        if span.then_end or span is spans[-1]:
            yield group
            group = []


@dataclass(frozen=True)
class Collator:
    recipe: Recipe
    trims: bool
    """Pad only to the longest in the micro-batch, and not to the context."""

    def __call__(self, samples: list[Sample]) -> tuple[Any, Tensor]:
        is_labelled, padding = self.recipe.form.is_labelled, self.recipe.tokenizer.padding
        lengths = np.array([len(tokens) for tokens, _ in samples])
        shift = 0 if is_labelled else 1
        width = max(1 + shift, lengths.max()) if self.trims else self.recipe.context + shift
        padded = np.full((len(samples), width), ~padding, np.int64)
        for row, (tokens, _) in zip(padded, samples, strict=True):
            row[: len(tokens)] = tokens
        ids = torch.from_numpy(np.where(padded < 0, ~padded, padded))
        if not is_labelled:
            targets = np.where(padded[:, 1:] < 0, IGNORED_TARGET, padded[:, 1:])
            return ids[:, :-1].contiguous(), torch.from_numpy(targets)
        mask = torch.from_numpy(np.arange(width) < lengths[:, None]).long()
        kind = torch.long if self.recipe.form.kind == "classification" else torch.float32
        values = torch.tensor([target for _, target in samples], dtype=torch.float64).to(kind)
        return {"input_ids": ids, "attention_mask": mask}, values


def class_of(label: object, classes: dict[str, int], where: object) -> int:
    if label not in classes:
        raise UsageError(f"{where} has the label {label}, which the training data has not.")
    return classes[str(label)]
