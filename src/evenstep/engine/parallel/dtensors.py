"""Importing DTensor takes half as long as importing torch, and one device has no use for it."""

from typing import TYPE_CHECKING, TypeGuard

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor


def is_dtensor(value: object) -> TypeGuard["DTensor"]:
    return type(value).__name__ == "DTensor"
