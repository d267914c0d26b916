"""Data sets, their order, and their way into batches."""

from evenstep.config import problem
from evenstep.config.fields import Section, Target
from evenstep.data import custom, digits, fashion_mnist, random_tokens, shakespeare
from evenstep.data.splits import Data


def load_data(settings: Section) -> Data:
    match settings:
        case problem.Digits():
            return Data(digits.load(settings))
        case problem.FashionMNIST():
            return Data(fashion_mnist.load(settings))
        case problem.Shakespeare():
            return Data(shakespeare.load(settings))
        case problem.RandomTokens():
            return Data(random_tokens.load(settings))
        case Target():
            return Data(custom.load(settings))
    raise TypeError(settings)
