"""The part of a run folder that makes its model usable without the data that it was trained on."""

import json
import shutil
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

from evenstep.data import reader_of
from evenstep.data.codec import Codec, Targets
from evenstep.data.splits import Data
from evenstep.errors import UsageError
from evenstep.models import ModelFactory
from evenstep.protocols import SampleSpec, Vocabulary
from evenstep.runs.result import check_format

FORMAT = 1
_FILE = "samples.json"


def write_preprocessing(folder: Path, data: Data, model: ModelFactory) -> None:
    draft = folder.with_name(f".{folder.name}.partial")
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir()
    spec = {key: value for key, value in vars(data.spec).items() if not callable(value)}
    spec["vocabulary"] = spec["vocabulary"] and asdict(spec["vocabulary"])
    reader = type(data.codec).__module__.split(".")[2] if data.codec else None
    saved = {"format": FORMAT, "reader": reader, "classes": data.known_classes, "spec": spec}
    (draft / _FILE).write_text(json.dumps(saved, indent=1), "utf-8")
    if data.codec:
        data.codec.save(draft)
    model.save(draft)
    shutil.rmtree(folder, ignore_errors=True)
    draft.rename(folder)


@dataclass(frozen=True)
class Preprocessing:
    folder: Path
    spec: SampleSpec
    codec: Codec | None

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
        return cls(folder, spec, codec)
