"""The part of `evenstep plan` that `--memory` adds."""

from typing import Any

from evenstep.config.fields import in_bytes
from evenstep.config.layout import Layout
from evenstep.tracking.logs import labelled
from evenstep.train.memory import USABLE, Forecast


def report_memory(forecast: Forecast, layout: Layout) -> tuple[dict[str, Any], str]:
    """As JSON and in words."""
    footprint, plan, capacity = forecast.footprint, forecast.experiment.plan, forecast.capacity
    peak, alternatives = forecast.peak(layout), forecast.alternatives()
    parameters = sum(weight.count for weight in footprint.weights)
    trained = sum(weight.count for weight in footprint.weights if weight.is_trained)
    per_step = footprint.flops_per_sample * plan.epoch.usual_batch
    in_all = plan.steps and round(footprint.flops_per_sample * plan.epoch.samples_in(plan.steps))
    numbers = {
        "is_estimate": True,
        "parameters": parameters,
        "trained_parameters": trained,
        "flops_per_step": round(per_step),
        "flops": in_all,
        "peak_bytes": round(peak.total),
        "at_peak": {name: round(size) for name, size in peak._asdict().items()},
        "device_bytes": capacity.size,
        "fits": forecast.fits(layout),
        "layouts": [
            {
                "overrides": forecast.overrides(other),
                "peak_bytes": round(forecast.peak(other).total),
            }
            for other in alternatives
        ],
    }
    verdict = (
        "It fits." if forecast.fits(layout) else f"That is over {USABLE:.0%}, and may not fit."
    )
    shares = (f"{name} {in_bytes(size)}" for name, size in peak._asdict().items() if size > 0)
    lines = {
        "parameters": f"{parameters:,}" + f", {trained:,} of them trained" * (trained < parameters),
        "FLOPs": f"{per_step:.3g} a step" + (f", {in_all:.3g} in all" if in_all else ""),
        "device": f"{in_bytes(capacity.size)} ({capacity.source})",
        "peak": f"{in_bytes(peak.total)} of tensors. "
        + ("It does not fit." if peak.total > capacity.size else verdict),
        "of which": ", ".join(shares),
    }
    others = [
        f"  {in_bytes(forecast.peak(other).total):>10} {forecast.overrides(other)}"
        for other in alternatives
    ]
    title = "Layouts that would fit" if others else "No layout would fit on these devices."
    return numbers, "\n".join([labelled("Estimate for each device", lines), title, *others])
