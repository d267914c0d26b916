"""Models that are written for another trainer, whose part of them would never run."""

from collections.abc import Iterator

_BASE_CLASSES = {
    "LightningModule": "training_step and configure_optimizers",
    "ComposerModel": "loss and metrics",
    "Trainer": "compile and train_step",
    "BaseModel": "train_step",
}
_PACKAGES = {"Trainer": "keras", "BaseModel": "mmengine"}
"""For the names that other classes have too."""


def objections(model: object) -> Iterator[str]:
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
