"""The `compile` section."""

from typing import Literal, Self

from pydantic import model_validator

from evenstep.config.fields import (
    AbsolutePath,
    OneLine,
    Section,
)


class Compile(Section):
    scope: Literal["none", "blocks", "model"] = "none"
    """What `torch.compile` is applied to: `none`, each of the `blocks`, or the whole `model`."""
    backend: OneLine = "inductor"
    mode: Literal["default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"] = (
        "default"
    )
    """Inductor's presets. On GPUs, `reduce-overhead` and `max-autotune` use CUDA graphs."""
    cache: AbsolutePath | None = None
    """Where compiled code is kept for all runs. By default in Evenstep's cache."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        self.refuse_unless(self.scope != "none", "compile.scope=blocks", "backend", "mode", "cache")
        self.refuse_unless(self.backend == "inductor", "compile.backend=inductor", "mode", "cache")
        return self
