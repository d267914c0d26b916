"""Everything that a layout asks of a model, checked before the model is touched."""

from torch import nn

from evenstep.config.degrees import check_degrees
from evenstep.config.layout import Layout
from evenstep.config.parallel import Sharded
from evenstep.engine.parallel import batch_norm, stages
from evenstep.engine.parallel.parts import Parts, find_parts


def check_layout(model: nn.Module, layout: Layout, length: int | None) -> Parts:
    """`length` is that of the data's sequences, if they have one."""
    parallel = layout.parallel
    parts = find_parts(model, parallel)
    batch = layout.micro_batch * layout.accumulation * layout.data_parallel
    check_degrees(parallel, layout.ranks, batch, parts.limits(length))
    if parallel.pipeline > 1:
        stages.check_stages(model, stages.cut(parts, parallel.stages))
    if parallel.sync_batch_norm:
        batch_norm.check_has_batch_norm(model)
    if not isinstance(parallel, Sharded) and not parallel.needs_plan:
        return parts
    from evenstep.engine.parallel import fsdp

    if isinstance(parallel, Sharded):
        fsdp.find_units(model, parts, parallel)
    if layout.uses_fsdp or parallel.needs_plan:
        name = f"parallel={parallel.name}" if layout.uses_fsdp else "Model parallelism"
        fsdp.check_gradients_are_dense(model, name)
    return parts
