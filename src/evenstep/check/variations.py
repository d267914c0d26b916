"""The layouts that an experiment is tried on."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from evenstep.config.degrees import DEGREES, divisors
from evenstep.config.layout import make_layout
from evenstep.config.settings import Settings
from evenstep.config.validation import show, validate
from evenstep.errors import UsageError
from evenstep.training.probe import Findings

MOST_RANKS = 8


@dataclass(frozen=True)
class Variation:
    devices: int = 1
    parallel: dict[str, Any] = field(default_factory=dict)
    micro_batch: int | None = None
    """By default the largest that works, up to that of the run it is compared with."""

    def __str__(self) -> str:
        words = [
            f"parallel{'' if key == 'name' else f'.{key}'}={show(value)}"
            for key, value in self.parallel.items()
        ]
        words += [f"hardware.devices={self.devices}"] * (self.devices > 1)
        words += [f"hardware.micro_batch_size={self.micro_batch}"] * bool(self.micro_batch)
        return " ".join(words) or "one device"

    def applied_to(self, base: Settings) -> Settings:
        tree = base.stored()
        tree["parallel"] = {"name": "ddp", "plan": tree["parallel"]["plan"], **self.parallel}
        tree["hardware"] |= {"devices": self.devices, "micro_batch_size": self.micro_batch}
        if not self.micro_batch and isinstance(most := base.hardware.micro_batch_size, int):
            sizes = [layout.micro_batch for layout in make_layout(validate(tree)).smaller()]
            tree["hardware"]["micro_batch_size"] = next((s for s in sizes if s <= most), sizes[-1])
        return validate(tree)


def own_layout(settings: Settings) -> Variation | None:
    """As the experiment has it, with all nodes' devices on this machine."""
    parallel, layout = settings.parallel, make_layout(settings)
    usual = type(parallel)(name=parallel.name).model_dump(mode="json")
    stored = parallel.model_dump(mode="json", exclude={"plan"})
    keys = {key: value for key, value in stored.items() if value != usual[key]}
    if parallel.name != "ddp":
        keys = {"name": parallel.name, **keys}
    return Variation(layout.ranks, keys) if keys or layout.ranks > 1 else None


def variations(base: Settings, findings: Findings) -> Iterator[Variation]:
    """Those that the batch and the model allow."""
    batch = base.train.batch_size
    smaller = [size for size in divisors(batch) if size < findings.micro_batch]
    candidates = [Variation(micro_batch=size) for size in smaller[-1:]]
    if ranks := next((count for count in (2, 3, 5) if batch % count == 0), None):
        candidates += [Variation(ranks, {"name": name}) for name in ("ddp", "zero", "fsdp")]
    for key in (key for key in DEGREES if key in findings.planned):
        candidates.append(Variation(2, {key: 2}))
    if {"tensor", "sequence"} <= set(findings.planned) and "context" in findings.planned:
        candidates.append(Variation(2, {"tensor": 2, "sequence": True}))
    candidates.append(Variation(parallel={"recompute": "full"}))
    for candidate in candidates:
        try:
            make_layout(candidate.applied_to(base), findings.limits)
        except UsageError:
            continue
        yield candidate
