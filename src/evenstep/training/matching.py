"""Keeping the meaning of classes, tokens, categories and scales when a run starts from another."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor

from evenstep.config.settings import Settings
from evenstep.data import images, table
from evenstep.data.codec import Codec
from evenstep.data.labels import Meaning, following_labels
from evenstep.data.table.encoders import Categories
from evenstep.data.text.codec import TextCodec
from evenstep.data.text.tokenizers import Characters
from evenstep.engine.parallel.surgery import bare_name
from evenstep.errors import listing
from evenstep.models import model_factory
from evenstep.protocols import SampleSpec, Stored

Meanings = dict[str, list[Meaning]]
"""For each of `inputs`, `outputs` and `tokens` that the data has names for."""


def following(own: Codec, earlier: Codec, extends: bool, keeps_scales: bool) -> Codec:
    """Returns the encoding for data that was loaded as `own`, as near as can be to `earlier`.

    If the run `extends` the earlier one, it keeps the names that its own data lacks.
    """
    if isinstance(own, table.Codec) and isinstance(earlier, table.Codec):
        return own.following(earlier, extends, keeps_scales)
    if isinstance(own, images.Codec):
        return replace(own, labels=following_labels(own.labels, earlier.targets.labels, extends))
    if not isinstance(own, TextCodec) or not isinstance(earlier, TextCodec):
        return own
    recipe, new, old = own.recipe, own.recipe.tokenizer, earlier.recipe.tokenizer
    if extends and isinstance(new, Characters) and isinstance(old, Characters):
        joined = old.extended_by(new) if set(new.names) <= set(old.names) else new.extended_by(old)
        recipe = recipe if joined.names == new.names else replace(recipe, tokenizer=joined)
    labels = own.labels and following_labels(own.labels, earlier.labels, extends)
    return replace(own, recipe=recipe, labels=labels)


def meanings_of(
    codec: Codec | None, classes: tuple[str, ...] | None = None, by_target: bool = False
) -> Meanings:
    """`classes` are those of a user's own data. `by_target` keeps two columns' classes apart."""
    meanings: Meanings = {}
    if labels := codec.targets.labels if codec else classes:
        target = codec.targets.names if codec and by_target else None
        meanings["outputs"] = [Meaning(label, target) for label in labels]
    if isinstance(codec, TextCodec):
        meanings["tokens"] = list(map(Meaning, codec.recipe.tokenizer.names))
    if isinstance(codec, table.Codec):
        meanings["inputs"] = [meaning for encoder in codec.inputs for meaning in encoder.meanings()]
        if not isinstance(codec.outputs, Categories):
            meanings["outputs"] = [m for encoder in codec.outputs for m in encoder.meanings()]
    return meanings


class _Move(NamedTuple):
    axis: int
    length: int
    """That the axis has in the earlier weights."""
    sources: Tensor
    """For each place along the axis, the earlier place with its name, or -1."""
    is_input: bool


@dataclass
class Matching:
    """How another run's weights are rearranged for this run's names."""

    moves: dict[str, list[_Move]] = field(default_factory=dict)
    left_out: set[str] = field(default_factory=set)
    notes: list[str] = field(default_factory=list)
    objections: list[str] = field(default_factory=list)

    def apply(self, weights: Mapping[str, Stored]) -> dict[str, Stored]:
        matched = {name: stored for name, stored in weights.items() if name not in self.left_out}
        for name in self.moves.keys() & matched.keys():
            for move in self.moves[name]:
                if tuple(matched[name].shape)[move.axis :][:1] == (move.length,):
                    matched[name] = _moved(matched[name][()], move)
        return matched


def match(
    settings: Settings,
    spec: SampleSpec,
    own: Meanings,
    earlier: Meanings,
    weights: Callable[[], Mapping[str, Stored]],
) -> Matching:
    matching, setting = Matching(), f"init.path={settings.init.path}"
    for kind, new in own.items():
        if (old := earlier.get(kind, new)) == new:
            continue
        places = {meaning: place for place, meaning in enumerate(old)}
        sources = torch.tensor([places.get(meaning, -1) for meaning in new])
        axes, others = _axes_of(kind, len(new), settings, spec)
        is_shifted = any(one != other for one, other in zip(old, new, strict=False))
        if not axes and not others and not is_shifted and kind != "inputs":
            continue  # The model has a size of its own, and no place in it changes its meaning.
        if axes and not others and (sources >= 0).any():
            for name, axis in axes:
                move = _Move(axis, len(old), sources, kind == "inputs")
                matching.moves.setdefault(name, []).append(move)
            matching.notes.append(
                f"The {kind} are matched with init.path's by name{_news(old, new)}."
            )
        elif settings.init.strict:
            unmatched = "" if axes else ", and the model does not take their number from the data"
            matching.objections.append(
                f"{setting} was trained with the {kind} {_shown(old)}. This data has "
                f"{_shown(new)}{unmatched}. Use data with the same {kind}, or set "
                "init.strict=false, which starts the weights for them anew."
            )
        else:
            names = {name for name, _ in axes} | others or _suspects(kind, len(old), weights())
            matching.left_out |= names
            matching.notes.append(
                f"The {kind} are not those of init.path, so these weights start anew: "
                f"{listing(sorted(names), 4) or 'those of another shape'}."
            )
    return matching


def _axes_of(
    kind: str, count: int, settings: Settings, spec: SampleSpec
) -> tuple[list[tuple[str, int]], set[str]]:
    """Finds the axes with a place for each name, as those that grow with one name more.

    Also returns the weights that grow in another way.
    """
    larger = spec
    if kind == "inputs":
        larger = replace(spec, input_shape=(count + 1,))
    elif kind == "outputs" and not spec.target_is_integer:
        larger = replace(spec, target_shape=(count + 1,))
    elif kind == "outputs" or spec.target_shape:
        larger = replace(spec, count_classes=lambda: count + 1, labels=None)
    if kind == "tokens" and spec.vocabulary:
        larger = replace(larger, vocabulary=replace(spec.vocabulary, size=count + 1))
    try:
        before, after = (_shapes(settings, each) for each in (spec, larger))
    except Exception:  # A model need not exist in another size, or without its values.
        return [], set()
    axes, others = [], set()
    for name, shape in before.items():
        for axis, sizes in enumerate(zip(shape, after.get(name, shape), strict=False)):
            if sizes == (count, count + 1):
                axes.append((name, axis))
            elif sizes[0] != sizes[1]:
                others.add(name)
    return axes, others


def _shapes(settings: Settings, spec: SampleSpec) -> dict[str, torch.Size]:
    model = model_factory(settings.model, settings.task, spec).sketch()
    return {bare_name(name): tensor.shape for name, tensor in model.state_dict().items()}


def _suspects(kind: str, count: int, weights: Mapping[str, Stored]) -> set[str]:
    """Returns the vectors and matrices that may have a place for each of `count` names."""
    shapes = {name: tuple(w.shape) for name, w in weights.items() if 1 <= len(w.shape) <= 2}
    if kind == "inputs":
        return {name for name, shape in shapes.items() if shape[-1] == count}
    if kind == "tokens":  # A vocabulary is often padded to a round size.
        sizes = [shape[0] for shape in shapes.values() if len(shape) == 2 and shape[0] >= count]
        count = min(sizes, default=count)
    return {name for name, shape in shapes.items() if shape[0] == count}


def _moved(values: Tensor, move: _Move) -> Tensor:
    """A new input has no effect at first, and a new class or token is like an average one."""
    spare = values.double().mean(move.axis, keepdim=True).to(values.dtype)
    if move.is_input and values.ndim > 1:
        spare = torch.zeros_like(spare)
    sources = move.sources % (move.length + 1)
    return torch.cat([values, spare], move.axis).index_select(move.axis, sources)


def _shown(meanings: list[Meaning]) -> str:
    names = (meaning.name for meaning in meanings)
    return listing(
        (name if name.strip().isprintable() and name.strip() else repr(name) for name in names), 6
    )


def _news(old: list[Meaning], new: list[Meaning]) -> str:
    olds, news = set(old), set(new)
    changes = {"New": [m for m in new if m not in olds], "Gone": [m for m in old if m not in news]}
    return "".join(f". {word}: {_shown(some)}" for word, some in changes.items() if some)
