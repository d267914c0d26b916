"""Prints one measure of all sides."""

import statistics
from collections.abc import Mapping, Sequence

from benchmarks.speed.pairing import paired_ratio


def show(
    title: str,
    unit: str,
    values: Mapping[str, Sequence[float]],
    losses: Mapping[str, float] | None = None,
) -> None:
    """The first side is the baseline."""
    print(f"\n{title}")
    baseline, width = next(iter(values)), max(20, *map(len, values))
    for name, own in values.items():
        ratio = "" if name == baseline else str(paired_ratio(own, values[baseline]))
        loss = f"final loss {losses[name]:.3f}" if losses else ""
        line = f"  {name:{width}} {statistics.median(own):9.2f} {unit:3}  {ratio:32} {loss}"
        print(line.rstrip(), flush=True)
