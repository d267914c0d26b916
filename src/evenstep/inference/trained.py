"""A run's model, rebuilt from its folder."""

import logging
from functools import cached_property
from pathlib import Path

import torch
from torch import nn

from evenstep.checkpoint.store import find_weights
from evenstep.checkpoint.tensors import check_fit
from evenstep.config.user_code import take_snapshot, targets_of
from evenstep.engine.precision import Numerics
from evenstep.inputs.changes import edits_since, in_words
from evenstep.models import model_factory
from evenstep.parallel.parallelize import allocate
from evenstep.parallel.surgery import bare_name, state_shapes, state_tensors
from evenstep.runs.folder import reopen
from evenstep.seeding import preserving_randomness, seed_host
from evenstep.train.attributes import Attributes
from evenstep.train.lazy import take_sizes
from evenstep.train.preprocessing import Preprocessing

log = logging.getLogger(__name__)


class TrainedRun:
    """A stored run, opened to use its weights and its preprocessing."""

    def __init__(self, path: Path, best: bool) -> None:
        self.folder, self.result, source = reopen(path, best)
        self.settings = self.folder.read_settings()
        self.origin = find_weights(str(source), source, needs_checkpoint=False)
        if self.result and self.result.status != "finished" and source == self.folder.path:
            log.warning("The run is %s. Using %s.", self.result.status, self.origin.path.name)
        if edits := edits_since(self.folder.inputs):
            log.warning("Since the run was trained, %s.", in_words(edits))

    @cached_property
    def preprocessing(self) -> Preprocessing:
        return Preprocessing.read(self.folder.preprocessing)

    def model(self, numerics: Numerics) -> nn.Module:
        """Returns the trained model, on the CPU and in eval mode."""
        settings, saved, result = self.settings, self.preprocessing, self.result
        code = take_snapshot(targets_of(settings)).fingerprint
        if result and code and result.code_fingerprint != code:
            log.warning("The code of a _target_ has changed since the run was trained.")
        with preserving_randomness(torch.device("cpu")):
            seed_host(settings.seed)  # For constants that it draws, which are not saved.
            model = model_factory(settings.model, settings.task, saved.spec, saved.folder).build()
        take_sizes(model, weights := self.origin.weights())
        allocate(model)
        numerics.cast_model(model)
        if stored := self.origin.other_weights("attributes"):
            Attributes.of_model(model, numerics.device).go_back(stored)
        check_fit(self.origin.path, weights, state_shapes(model))
        state = {name: weights[bare_name(name)][()] for name in state_tensors(model)}
        model.load_state_dict(state, strict=False)
        return model.eval()
