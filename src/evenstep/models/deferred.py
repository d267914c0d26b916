"""Building a model without the memory for its parameters."""

from collections.abc import Callable

from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.utils.weak import WeakIdKeyDictionary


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
