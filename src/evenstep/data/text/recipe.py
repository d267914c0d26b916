"""Turns rows of text, prompts or chats into documents of tokens, and those into batches."""

import json
import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from evenstep.config.data import Text
from evenstep.data.digests import Digests, of_texts, paired
from evenstep.data.sources import find_column, require_column
from evenstep.data.text.source import Chunk, Row
from evenstep.data.text.tokenizers import Message, Tokenizer, Tokens
from evenstep.errors import UsageError, choices, listing
from evenstep.protocols import IGNORED_TARGET

Kind = Literal["text", "prompt", "chat", "classification", "regression"]

_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant"}


class Span(NamedTuple):
    """A stretch of a row's text, which either counts in the loss or does not."""

    text: str
    is_learnt: bool
    then_end: bool = False
    """Whether the token that closes a document follows it."""


@dataclass(frozen=True)
class Form:
    """What a row means: a text, a prompt with its completion, a chat, or a text with a target."""

    kind: Kind
    column: str
    """The column with the text, the prompt or the chat."""
    answer: str | None = None
    """The column with the completion or the target."""

    @property
    def is_labelled(self) -> bool:
        return self.kind in ("classification", "regression")

    def text_of(self, row: Row) -> str:
        return row.values if isinstance(row.values, str) else _text(row, self.column)

    def spans(self, row: Row, tokenizer: Tokenizer) -> list[Span]:
        if self.kind == "chat":
            return list(_chat_spans(self.messages_of(row), tokenizer, row.where))
        if self.kind == "prompt" and self.answer:
            return [Span(self.text_of(row), False), Span(_text(row, self.answer), True, True)]
        return [Span(self.text_of(row), True, True)]

    def target_of(self, row: Row) -> str | float:
        value = _cell(row, self.answer or "")
        text = str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()
        if not text or isinstance(value, list | dict) or value != value:
            raise UsageError(f"{row.where}: {self.answer} is {value!r}. Give each row one target.")
        if self.kind == "classification":
            return text
        try:
            if math.isfinite(number := float(text)):
                return number
        except ValueError:
            pass
        raise UsageError(f"{row.where}: {self.answer} is {text!r}. Write a number such as 1.5.")

    def messages_of(self, row: Row) -> list[Message]:
        if isinstance(row.values, str):
            return [{"role": "user", "content": row.values}]
        try:
            cell = _cell(row, self.column)
            turns = json.loads(cell) if isinstance(cell, str) else cell
            return [_message(turn) for turn in turns]
        except (ValueError, TypeError, KeyError, AttributeError):
            raise UsageError(
                f"{row.where}: {self.column} must be a list such as "
                '[{"role": "user", "content": "..."}, {"role": "assistant", "content": "..."}].'
            ) from None


def find_form(settings: Text, task: str, first: Row) -> Form:
    """Returns the form that the settings state, or else the one that the first row shows."""
    try:
        form = _find_form(settings, task, first)
    except UsageError as error:  # A missing header is the cause of a missing column.
        raise UsageError("\n".join([*first.objections, str(error)])) from None
    classes = [form.answer or ""] if form.kind == "classification" else []
    if others := [name for name in settings.categorical if not find_column(name, classes)]:
        raise UsageError(
            f"data.categorical holds {listing(others)}, but of text it can name only the target "
            "of task=classification. Take it out."
        )
    return form


def _find_form(settings: Text, task: str, first: Row) -> Form:
    is_labelled = task != "causal_lm" and (task != "custom" or settings.target)
    if settings.target and not is_labelled:
        raise UsageError(
            f"data.target={settings.target}: task={task} predicts the next token. Remove it, or "
            "use task=classification."
        )
    if isinstance(first.values, str):
        keys = ("column", "prompt", "completion", "target")
        if key := next((key for key in keys if getattr(settings, key)), None):
            raise UsageError(
                f"data.{key}={getattr(settings, key)}: {first.where} is plain text, and has no "
                "columns. Use a file that ends in .jsonl, .csv or .parquet."
            )
        return Form("text", "text")
    columns = list(first.values)

    def pick(key: str, *usual: str) -> str | None:
        if given := getattr(settings, key):
            return require_column(f"data.{key}", given, columns, first.where)
        return next(filter(None, (find_column(name, columns) for name in usual)), None)

    def require(key: str, found: str | None, more: str = "") -> str:
        if found is None:
            raise UsageError(
                f"data.{key} is missing. Set it to one of the columns in {first.where}: "
                f"{listing(columns)}.{more}"
            )
        return found

    if is_labelled and not (settings.prompt or settings.completion):
        hint = " To predict the next token, use task=causal_lm."
        target = require("target", pick("target", "label", "target"), hint)
        others = [column for column in columns if column != target]
        column = pick("column", "text", *(others if len(others) == 1 else ()))
        kind: Kind = "regression" if task == "regression" else "classification"
        return Form(kind, require("column", column), target)
    has_prompt = settings.prompt or (
        pick("prompt", "prompt") and not find_column("messages", columns)
    )
    if not settings.column and (settings.completion or has_prompt):
        prompt, answer = pick("prompt", "prompt"), pick("completion", "completion", "response")
        return Form("prompt", require("prompt", prompt), require("completion", answer))
    found = pick("column", "messages", "conversations", "text", *columns[: len(columns) == 1])
    column = require("column", found, " Or set data.prompt and data.completion.")
    is_chat = isinstance(first.values[column], list) or find_column("messages", [column])
    return Form("chat" if is_chat else "text", column)


def _cell(row: Row, name: str) -> Any:
    if isinstance(row.values, str):
        raise UsageError(f"{row.where} is plain text, and {name} needs a file with columns.")
    if (column := find_column(name, row.values)) is None:
        lack = f"{row.where}: this row has no {name}. {choices(name, row.values)}"
        raise UsageError("\n".join([*row.objections, lack]))
    if row.values[column] is None:
        raise UsageError(f"{row.where}: {name} is empty. Fill it in, or remove the row.")
    return row.values[column]


def _text(row: Row, name: str) -> str:
    if isinstance(value := _cell(row, name), list | dict):
        raise UsageError(f"{row.where}: {name} is a {type(value).__name__}. It must be text.")
    return str(value).replace("\r\n", "\n")


def _message(turn: dict[str, Any]) -> Message:
    """Returns a chat's turn as role and content. ShareGPT's files say `from` and `value`."""
    role = str(turn["role"] if "role" in turn else turn["from"]).strip().lower()
    content = turn["content"] if "content" in turn else turn["value"]
    if not isinstance(content, str):
        raise TypeError(content)
    return turn | {"role": _ROLES.get(role, role), "content": content}


def _chat_spans(messages: list[Message], tokenizer: Tokenizer, where: str) -> Iterator[Span]:
    """Yields a chat's spans. An answer is what the template adds to the text that asks for it."""
    answers = [n for n, message in enumerate(messages) if n and message["role"] == "assistant"]
    if not answers:
        raise UsageError(f"{where}: this chat has no answer from the assistant. Remove it.")
    done = ""
    for number in answers:
        try:
            asked = tokenizer.render(messages[:number], asks_for_answer=True)
            answered = tokenizer.render(messages[: number + 1], asks_for_answer=False)
        except UsageError as error:
            raise UsageError(f"{where}: {error}") from None
        if not asked.startswith(done) or not answered.startswith(asked):
            raise UsageError(
                f"{where}: the tokenizer's chat template rewrites earlier turns, so the answers "
                "cannot be told apart. Use rows with a prompt and a completion."
            )
        yield Span(asked[len(done) :], False)
        yield Span(answered[len(asked) :], True, then_end=not tokenizer.has_chat_template)
        done = answered


# From rows to documents of tokens, and from those to batches.


Sample = tuple[Tokens, float]
"""Tokens, and a labelled text's class or value. A token that is not learnt is `~token`."""


class Document(NamedTuple):
    """One row as tokens, with its target if it has one."""

    tokens: Tokens
    target: str | float = 0.0
    is_cut: bool = False


@dataclass(frozen=True)
class Recipe:
    """All that decides how rows become tokens: their form, the tokenizer, the context, packing."""

    form: Form
    tokenizer: Tokenizer
    context: int
    pack: bool

    @property
    def key(self) -> list[Any]:
        """Returns all that decides the documents, for the cache's key."""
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
        """Hashes the rows, whatever the tokenizer, the context, and the case and spacing."""
        pairs = [self._input_and_target(row) for row in chunk.rows]
        inputs = (" ".join(pair[0].casefold().split()) for pair in pairs)
        return paired(of_texts(inputs), of_texts(pair[1] for pair in pairs))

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
        """Returns the tokens that open a document. A chat template writes its own."""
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
    """Yields the texts up to each end token."""
    group: list[str] = []
    for span in spans:
        group.append(span.text)
        if span.then_end or span is spans[-1]:
            yield group
            group = []


@dataclass(frozen=True)
class Collator:
    """Pads samples of tokens into a batch of inputs and targets."""

    recipe: Recipe
    trims: bool
    """Whether to pad only to the longest in the micro-batch, and not to the context."""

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
            if self.trims:  # A row's last token is no input, whether or not it is the longest.
                ids[np.arange(len(ids)), lengths - 1] = padding
            return ids[:, :-1].contiguous(), torch.from_numpy(targets)
        mask = torch.from_numpy(np.arange(width) < lengths[:, None]).long()
        kind = torch.long if self.recipe.form.kind == "classification" else torch.float32
        values = torch.tensor([target for _, target in samples], dtype=torch.float64).to(kind)
        return {"input_ids": ids, "attention_mask": mask}, values


def class_of(label: object, classes: dict[str, int], where: object) -> int:
    if label not in classes:
        raise UsageError(f"{where} has the label {label}, which the training data has not.")
    return classes[str(label)]
