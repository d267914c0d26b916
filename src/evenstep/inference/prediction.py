"""`evenstep predict`: a row for each input."""

import logging
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from evenstep.config.problem import Regression
from evenstep.data import table
from evenstep.data.batches import load_batch
from evenstep.data.codec import Inputs, Targets
from evenstep.data.text.codec import TextCodec
from evenstep.data.text.tokenizers import Pretrained
from evenstep.engine.precision import Numerics, call
from evenstep.errors import UsageError
from evenstep.inference.generation import Sampling, generate
from evenstep.inference.inputs import InputSettings, read_options
from evenstep.inference.tensors import read_tensor_inputs
from evenstep.inference.trained import TrainedRun
from evenstep.tasks.outputs import prediction_in

log = logging.getLogger(__name__)

Row = dict[str, Any]

_LARGEST_BATCH = 256


def predict(
    run: TrainedRun, source: str, sampling: Sampling | None, given: InputSettings
) -> Iterator[Row]:
    """`sampling` is None unless the user has asked for some."""
    on_gpu = run.settings.hardware.device != "cpu" and torch.cuda.is_available()
    device = torch.device("cuda" if on_gpu else "cpu")
    numerics, codec = Numerics(run.settings.precision, device), run.preprocessing.codec
    options = read_options(source, given, run.settings.data, codec)
    if isinstance(codec, TextCodec) and not codec.recipe.form.is_labelled:
        prompts, model = list(codec.prompts(source, options)), run.model(numerics).to(device)
        for prompt, tokens in prompts:
            with numerics.autocast():
                text = generate(model, tokens, codec.recipe, sampling or Sampling(), device)
            is_spaced = prompt.endswith(" ") and isinstance(codec.recipe.tokenizer, Pretrained)
            yield {"prompt": prompt, "completion": text.removeprefix(" " * is_spaced)}
        return
    if sampling:
        raise UsageError("This run does not generate text. Leave out the options for sampling.")
    if isinstance(codec, table.Codec) and given.decimal:
        codec = codec.model_copy(update={"decimal": given.decimal})
    if isinstance(codec, table.Codec | TextCodec):
        inputs = codec.read(source, options)
    elif codec:
        inputs = codec.read(source)
    else:
        inputs = read_tensor_inputs(source, run.preprocessing.spec, options)
    for note in inputs.notes:
        log.info("Note: %s", note)
    model, count = run.model(numerics).to(device), len(inputs.dataset)
    size = min(run.result.legs[-1].micro_batch if run.result else 1, _LARGEST_BATCH)
    for start in range(0, count, size):
        indices = np.arange(start, min(start + size, count))
        with torch.no_grad(), numerics.autocast():
            output = call(model, numerics.place_input(load_batch(inputs.dataset, indices, 0)[0]))
        yield from _rows(inputs, indices.tolist(), _columns(run, prediction_in(output).cpu()))


def _columns(run: TrainedRun, output: Tensor) -> dict[str, list[Any]]:
    targets, spec = run.preprocessing.targets, run.preprocessing.spec
    has_classes = spec.target_is_integer and not isinstance(run.settings.task, Regression)
    if has_classes and output.ndim == len(spec.target_shape or ()) + 2 and output.shape[-1] > 1:
        probability, chosen = output.softmax(-1).max(-1)
        labels = np.array(targets.labels)[chosen.numpy()] if targets.labels else chosen
        return {"prediction": labels.tolist(), "probability": _short(probability)}
    return _values(output.reshape(len(output), -1), targets)


def _values(output: Tensor, targets: Targets) -> dict[str, list[Any]]:
    if targets.scale and targets.shift:
        scale, shift = (
            torch.tensor(x, dtype=torch.float64) for x in (targets.scale, targets.shift)
        )
        output = output * scale + shift
    if output.shape[1] == 1:
        return {"prediction": _short(output[:, 0])}
    if len(targets.names) != output.shape[1]:
        return {"prediction": _short(output)}
    return {f"prediction_{name}": _short(output[:, i]) for i, name in enumerate(targets.names)}


def _short(values: Tensor) -> list[Any]:
    """Without the digits that widening to a Python float would make up."""
    if values.dtype is torch.float64:
        return values.tolist()
    return values.numpy().astype(str).astype(float).tolist()  # type: ignore[no-any-return]


def _rows(inputs: Inputs, indices: list[int], found: dict[str, list[Any]]) -> Iterator[Row]:
    given = {name + "_given" * (name in found): cells for name, cells in inputs.columns.items()}
    for number, index in enumerate(indices):
        row = {name: cells[index] for name, cells in given.items()}
        yield row | {name: cells[number] for name, cells in found.items()}
