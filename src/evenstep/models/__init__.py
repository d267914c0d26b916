"""Builds the model that the settings name. The built-in ones take their sizes from the data."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.utils.weak import WeakIdKeyDictionary

from evenstep.config import problem
from evenstep.config.fields import BuiltIn, Section, Target
from evenstep.config.targets import bind, locate, missing_arguments
from evenstep.errors import UsageError
from evenstep.models.gpt import GPT
from evenstep.models.huggingface import Pretrained
from evenstep.models.small import CNN, MLP, Linear
from evenstep.protocols import SampleSpec

# Building a model without the memory for its parameters.


def on_meta(make: Callable[[], nn.Module]) -> nn.Module:
    """Unlike under `torch.device("meta")`, buffers keep their values."""
    moved = WeakIdKeyDictionary()

    def move(_module: nn.Module, _name: str, parameter: nn.Parameter) -> nn.Parameter | None:
        if parameter.is_meta:
            return None
        empty = nn.Parameter(parameter.detach().to("meta"), parameter.requires_grad)
        return moved.setdefault(parameter, empty)  # type: ignore[no-any-return]

    with register_module_parameter_registration_hook(move):  # type: ignore[arg-type]
        return make()


# Models that are written for another trainer, whose part of them would never run.


_BASE_CLASSES = {
    "LightningModule": "training_step and configure_optimizers",
    "ComposerModel": "loss and metrics",
    "Trainer": "compile and train_step",
    "BaseModel": "train_step",
}
_PACKAGES = {"Trainer": "keras", "BaseModel": "mmengine"}
"""For the names that other classes have too."""


def foreign_objections(model: object) -> Iterator[str]:
    """`model` is a module or its class. No other trainer is imported to find out."""
    model = getattr(model, "_orig_mod", model)  # What torch.compile has wrapped.
    made = model if isinstance(model, type) else type(model)
    for base in made.__mro__:
        package = base.__module__.partition(".")[0]
        if base.__name__ in _BASE_CLASSES and _PACKAGES.get(base.__name__, package) == package:
            kind = base.__name__ if base.__name__ not in _PACKAGES else f"model of {package}"
            yield _message(f"is a {kind}, and its {_BASE_CLASSES[base.__name__]}", made)
            return
    if hasattr(made, "training_step"):
        yield _message("is written for another trainer, and its training_step", made)


def _message(problem: str, made: type) -> str:
    return (
        f"model._target_: {made.__name__} {problem} would be ignored. To port it, let the target "
        "give the plain torch.nn.Module inside, or one that wraps it and calls its forward. Move "
        "the loss to task=custom, and the optimizer and schedule to optimizer and scheduler."
    )


# Models are plain modules. The built-in ones take their sizes from the data.


@dataclass(frozen=True)
class ModelFactory:
    build: Callable[[], nn.Module]
    pretrained: Pretrained | None = None
    objections: tuple[str, ...] = ()
    """Those that show without building it."""

    def sketch(self) -> nn.Module:
        """The model on the meta device."""
        return on_meta(self.pretrained.without_weights if self.pretrained else self.build)

    @property
    def fingerprint(self) -> str | None:
        return self.pretrained.fingerprint() if self.pretrained else None

    def save(self, folder: Path) -> None:
        if self.pretrained:
            self.pretrained.save(folder)


def model_factory(
    settings: Section, task: Section, spec: SampleSpec, saved: Path | None = None
) -> ModelFactory:
    """Check that the model suits the data, without allocating it yet.

    With the folder that a run has `saved`, nothing is downloaded.
    """
    if isinstance(settings, problem.HuggingFace):
        pretrained = Pretrained.find(settings, spec, saved)
        return ModelFactory(pretrained, pretrained)
    if isinstance(settings, Target):
        make = _deferred(bind("model", _with_sizes(settings, task, spec)))
        target = locate("model._target_", settings.target)
        objections = tuple(foreign_objections(target)) if isinstance(target, type) else ()
        return ModelFactory(lambda: _checked(make(), settings), objections=objections)
    return ModelFactory(_built_in(settings, task, spec))


def _with_sizes(settings: Target, task: Section, spec: SampleSpec) -> Target:
    """A target is told the data's sizes, if it has arguments for them that are not set."""
    sizes: dict[str, Callable[[], int]] = {}
    if spec.vocabulary or spec.input_shape is not None:
        size = spec.vocabulary.size if spec.vocabulary else math.prod(spec.input_shape or ())
        sizes["num_inputs"] = lambda: size
    if (targets := spec.target_shape) is not None:
        has_classes = _has_classes(task, spec)
        sizes["num_outputs"] = spec.count_classes if has_classes else lambda: math.prod(targets)
    missing = missing_arguments(locate("model._target_", settings.target), settings)
    return settings.model_copy(update={name: sizes[name]() for name in missing if name in sizes})


def _has_classes(task: Section, spec: SampleSpec) -> bool:
    return spec.target_is_integer and not isinstance(task, problem.Regression)


def _built_in(settings: Section, task: Section, spec: SampleSpec) -> Callable[[], nn.Module]:
    assert isinstance(settings, BuiltIn)
    inputs, targets = spec.input_shape, spec.target_shape
    if inputs is None or targets is None:
        raise UsageError(
            f"model={settings.name} needs one tensor as input and one as target. "
            "For labelled texts use model=huggingface, and for other data model=custom."
        )
    if isinstance(settings, problem.GPT):
        if not spec.input_is_tokens or not spec.target_is_integer or targets != inputs:
            raise UsageError(
                "model=gpt needs sequences of token ids with one target each, and this data has "
                f"inputs {list(inputs)} and targets {list(targets)}. Try model=mlp."
            )
        return _deferred(partial(GPT, spec.count_classes(), inputs[0], **_arguments(settings)))

    outputs = (*targets, spec.count_classes()) if _has_classes(task, spec) else targets
    if isinstance(settings, problem.CNN):
        image = _image_shape(inputs, poolings=len(settings.channels))
        return partial(CNN, image, outputs, **_arguments(settings))
    assert isinstance(settings, problem.MLP | problem.LinearModel)
    dense = MLP if isinstance(settings, problem.MLP) else Linear
    return partial(dense, math.prod(inputs), outputs, **_arguments(settings))


def check_saveable(model: nn.Module) -> None:
    """Now, and not at the first checkpoint."""
    draws_its_own = hasattr(model, "init_parameter")
    for name, value in model.state_dict(keep_vars=True).items():
        if not isinstance(value, Tensor):
            raise UsageError(
                f"The model's {name} is {type(value).__name__}, and only tensors can be saved. "
                "Keep that state in a buffer."
            )
        if value.is_meta and not (isinstance(value, nn.Parameter) and draws_its_own):
            raise UsageError(
                f"The model's {name} is on the meta device and has no values. Build it on the CPU, "
                "or give the model a method init_parameter(name, values)."
            )
        if nn.parameter.is_lazy(value):
            raise UsageError(
                f"The model's {name} is lazy and has no size yet. Let your _target_ call the "
                "model once on a batch of zeros, or use layers with fixed sizes."
            )


def _deferred(make: partial[Any]) -> Callable[[], nn.Module]:
    """A class that can draw each parameter on its own is never built whole."""
    return partial(on_meta, make) if hasattr(make.func, "init_parameter") else make


def _arguments(settings: Section) -> dict[str, Any]:
    return settings.model_dump(exclude={"name"})


def _checked(model: object, settings: Target) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise UsageError(
            f"model._target_={settings.target} gave {type(model).__name__}. "
            "It must give a torch.nn.Module."
        )
    return model


def _image_shape(shape: tuple[int, ...], poolings: int) -> tuple[int, int, int]:
    match shape:
        case (pixels,) if math.isqrt(pixels) ** 2 == pixels:
            image = (1, math.isqrt(pixels), math.isqrt(pixels))
        case (height, width):
            image = (1, height, width)
        case (channels, height, width):
            image = (channels, height, width)
        case _:
            raise UsageError(
                f"model=cnn needs images, and inputs are {list(shape)}. Try model=mlp."
            )
    if (possible := min(image[1:]).bit_length() - 1) < poolings:
        raise UsageError(
            f"model.channels has {poolings} entries, and images of {image[1]} × {image[2]} can be "
            f"halved only {possible} times. Shorten it."
        )
    return image
