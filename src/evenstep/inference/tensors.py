"""Inputs for a run whose data came from code, and so has no reader of its own."""

import math
import re
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from evenstep.checkpoint.tensors import read_weights
from evenstep.config.files import ReadOptions
from evenstep.data.batches import Samples
from evenstep.data.codec import Inputs
from evenstep.data.sources import format_of, open_text
from evenstep.errors import UsageError
from evenstep.protocols import SampleSpec

_HOW = "Give the model's inputs as a .npy, .npz or .safetensors file, or as a CSV file of numbers."


def read_tensor_inputs(source: str, spec: SampleSpec, options: ReadOptions) -> Inputs:
    file = Path(source)
    if not file.is_file():
        raise UsageError(f"{source}: there is no such file. {_HOW}")
    arrays = _read(file, options)
    if spec.input_shape is not None:
        if len(arrays) != 1:
            raise UsageError(f"{source} holds {len(arrays)} arrays, and the model takes one.")
        samples: list[Any] = list(_shaped(next(iter(arrays.values())), spec, source))
    elif len({array.shape[:1] for array in arrays.values()} - {()}) == 1:
        samples = [
            dict(zip(arrays, row, strict=True)) for row in zip(*arrays.values(), strict=True)
        ]
    else:
        raise UsageError(f"{source}: each array must have one row for each sample.")
    return Inputs(Samples([(sample, 0) for sample in samples]), {"row": range(1, len(samples) + 1)})


def _read(file: Path, options: ReadOptions) -> dict[str, Tensor]:
    kind = format_of(file)
    if kind in (".safetensors", ".pt", ".pth"):
        return {name: stored[()] for name, stored in read_weights(file).items()}
    try:
        if kind in (".npy", ".npz"):
            loaded = np.load(file, allow_pickle=False)
            arrays = {"": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
        else:
            with open_text(file, options) as text:
                lines = text.read().strip().splitlines() or ["empty"]
            if lines[1:] and _is_header(lines[0], file, options):
                del lines[0]
            arrays = {"": np.loadtxt(lines, delimiter="\t" if kind == ".tsv" else ",", ndmin=2)}
        return {name: torch.from_numpy(array) for name, array in arrays.items()}
    except (OSError, ValueError, TypeError, EOFError) as error:
        raise UsageError(f"{file}: {str(error).rstrip('.')}. {_HOW}") from None


def _is_header(line: str, file: Path, options: ReadOptions) -> bool:
    if isinstance(options.header, tuple):
        raise UsageError("data.header: this run's inputs have no names. Write true or false.")
    if options.header is not None:
        return options.header
    cells = re.split(r"[,\t]", line.strip())
    if cells[1:] and cells == [str(number) for number in range(len(cells))]:
        raise UsageError(
            f"{file}, line 1: 0, 1 and so on may be a sample, or the header that pandas writes. "
            "Add data.header=false to predict it, or data.header=true to skip it."
        )
    return not re.search(r"(^|[,\t])\s*[-+.\d]", line)


def _shaped(array: Tensor, spec: SampleSpec, source: str) -> Tensor:
    shape = spec.input_shape or ()
    if spec.input_is_tokens:
        return array.long().reshape(-1, *array.shape[-1:])
    if array.shape == shape:
        return array[None]
    if array.ndim and math.prod(array.shape[1:]) == math.prod(shape):
        return array.reshape(-1, *shape)
    if spec.is_collated:
        return array
    raise UsageError(
        f"{source} has shape {list(array.shape)}, and a sample has shape {list(shape)}."
    )
