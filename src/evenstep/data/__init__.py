"""Data sets, their order, and their way into batches."""

from importlib import import_module
from typing import Any

from evenstep.config import problem
from evenstep.config.fields import Section, Target
from evenstep.config.files import FileData, setting_of
from evenstep.config.images import Images
from evenstep.data import custom, digits, fashion_mnist, random_tokens, shakespeare
from evenstep.data.codec import Codec, Loaded, Wishes
from evenstep.data.sources import check_are_apart
from evenstep.data.splits import Data


def load_data(settings: Section, wishes: Wishes | None = None, codec: Codec | None = None) -> Data:
    """With a run's `codec`, nothing is fitted anew."""
    match settings:
        case FileData():
            if not isinstance(settings, Images):  # Whose folder may hold the other splits.
                check_are_apart({setting_of(split): at for split, at in settings.sources.items()})
            return Data(reader_of(settings.name).load(settings, wishes or Wishes(), codec))
        case problem.Digits():
            return Data(Loaded(digits.load(settings)))
        case problem.FashionMNIST():
            return Data(Loaded(fashion_mnist.load(settings)))
        case problem.Shakespeare():
            return Data(shakespeare.load(settings))
        case problem.RandomTokens():
            return Data(Loaded(random_tokens.load(settings)))
        case Target():
            return Data(Loaded(custom.load(settings)))
    raise TypeError(settings)


def reader_of(kind: str) -> Any:
    """The package with the `load` and the `Codec` for `data=<kind>`."""
    return import_module(f"evenstep.data.{kind}")
