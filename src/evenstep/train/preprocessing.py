"""The part of a run folder that makes its model usable without the data that it was trained on."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from evenstep.data import reader_of
from evenstep.data.codec import Codec, Targets
from evenstep.errors import UsageError
from evenstep.protocols import SampleSpec, Vocabulary
from evenstep.runs.checkpoints import link_into
from evenstep.runs.files import remove, replacing
from evenstep.runs.result import check_format
from evenstep.tasks.base import PairTask

if TYPE_CHECKING:
    from evenstep.train.experiment import Experiment

FORMAT = 1
_FILE = "samples.json"


def write_preprocessing(folder: Path, experiment: "Experiment") -> None:
    data, model = experiment.data, experiment.model
    spec = {key: value for key, value in vars(data.spec).items() if not callable(value)}
    spec["vocabulary"] = spec["vocabulary"] and asdict(spec["vocabulary"])
    reader = type(data.codec).__module__.split(".")[2] if data.codec else None
    classes = data.known_classes or data.stated_classes
    saved = {"format": FORMAT, "reader": reader, "classes": classes, "spec": spec}
    if not isinstance(experiment.task, PairTask):
        saved["has_own_task"] = True
    named = {"class_names": names} if (names := data.class_names) else {}
    if not experiment.settings.init.path:
        saved["trained_on"] = data.fingerprint
    with replacing(folder) as draft:
        draft.mkdir()
        (draft / _FILE).write_text(json.dumps(saved | named, indent=1), "utf-8")
        if data.codec:
            data.codec.save(draft)
        model.save(draft)
        if experiment.inheritance:
            experiment.inheritance.save_seen(draft)
        # The user may keep files here too. They are linked, since a failure removes the draft.
        link_into(draft, [file for file in folder.glob("*") if not (draft / file.name).exists()])
        remove(folder)


@dataclass(frozen=True)
class Preprocessing:
    folder: Path
    spec: SampleSpec
    codec: Codec | None
    class_names: tuple[str, ...] | None = None
    """Of a user's own data, which has no codec."""
    trained_on: str | None = None
    """The fingerprint of the data, if the weights have seen no other. An export has no result."""
    classes: int | None = None
    has_own_task: bool = False
    """Whether a user's `Task` has trained the model, whose output may then mean anything."""

    @property
    def targets(self) -> Targets:
        return self.codec.targets if self.codec else Targets()

    @classmethod
    def read(cls, folder: Path) -> Self:
        try:
            saved = json.loads((folder / _FILE).read_bytes())
            check_format(folder / _FILE, saved["format"], FORMAT)
            values: Any = {
                k: tuple(v) if isinstance(v, list) else v for k, v in saved["spec"].items()
            }
            values["vocabulary"] = values["vocabulary"] and Vocabulary(**values["vocabulary"])
            spec = SampleSpec(**values, count_classes=lambda: int(saved["classes"]))
            codec = reader_of(saved["reader"]).Codec.load(folder) if saved["reader"] else None
        except (OSError, ValueError, KeyError, TypeError, ImportError) as error:
            raise UsageError(
                f"{folder} is missing or damaged ({error}). Run the training command again, which "
                "writes it anew."
            ) from None
        class_names = tuple(saved.get("class_names", ())) or None
        more = saved.get("trained_on"), saved.get("classes"), saved.get("has_own_task", False)
        return cls(folder, spec, codec, class_names, *more)
