"""The global batch, the devices and how the model is spread over them."""

from dataclasses import dataclass

from evenstep.importers.common import device_count, set_batch, set_workers
from evenstep.importers.draft import Draft
from evenstep.importers.mindformers.names import Defaults
from evenstep.importers.source import Source

_IS_SHARDED = {
    **dict.fromkeys(("0", "3", "data_parallel", "hybrid_parallel", "stand_alone"), False),
    **dict.fromkeys(("1", "2", "semi_auto_parallel", "auto_parallel"), True),
}
_DEGREES = ("data_parallel", "model_parallel", "pipeline_stage", "expert_parallel")
_FACTORS = ("gradient_accumulation_steps", "micro_batch_num", "micro_batch_interleave_num")
_CONTEXT = "parallel_config.context_parallel"


@dataclass(frozen=True)
class Batches:
    scaled_by: int
    """What `lr_scale` takes for the batch: the devices times the loader's batch."""
    accumulates: bool = False


def convert(source: Source, draft: Draft, defaults: Defaults) -> Batches:
    draft["parallel"] = "ddp"
    micro = source.count(source.first("batch_size", "per_device_train_batch_size"), defaults.batch)
    is_parallel = source.flag("use_parallel") and not source.flag("use_cpu")
    if is_parallel and _IS_SHARDED[source.choice("parallel_mode", _IS_SHARDED, "1")]:
        batches = _sharded(source, draft, micro)
    else:
        batches = _plain(draft, micro, is_parallel)
        if is_parallel and draft["hardware.devices"] > 1 and not source.flag("gradients_mean"):
            draft.differ("The replicas' gradients are averaged, where mindformers adds them up.")
    draft.offer("hardware.eval_micro_batch_size", source.count("per_device_eval_batch_size", None))
    if source.raw("recompute"):
        draft["parallel.recompute"] = "full"
    elif source.raw("select_recompute"):
        draft["parallel.recompute"] = "selective"
    _hardware(source, draft)
    _compilation(source, draft)
    return batches


def _plain(draft: Draft, micro: int, is_parallel: bool) -> Batches:
    copies = device_count(draft, "The global batch grows with their number.") if is_parallel else 1
    devices = draft.given_devices or 1
    set_batch(draft, micro * copies, micro, devices, devices)
    why = "It has no effect, as in mindformers: that needs use_parallel and parallel_mode 1 or 2."
    draft.remark(why, *_DEGREES, *_FACTORS)
    return Batches(scaled_by=micro * copies)


def _sharded(source: Source, draft: Draft, micro: int) -> Batches:
    data, tensor, stages, expert = (source.count(name, 1) for name in _DEGREES)
    context = source.count(_CONTEXT, 1)
    stated = data * tensor * stages * context
    rounds = source.count("micro_batch_num" if stages > 1 else "gradient_accumulation_steps", 1)
    share = micro * rounds * source.count("micro_batch_interleave_num", 1)
    strategy = source.raw("dataset_strategy")
    is_full = source.flag("full_batch", True) and strategy in (None, "full_batch")
    # An explicit split of the inputs came with 1.5, which counts the replicas.
    counts_devices = not is_full and not isinstance(strategy, list)
    batch = share * (stated if counts_devices else data)
    if counts_devices and stated != data:
        draft.assume(
            f"Without full_batch, all {stated} devices count towards the global batch, as in "
            f"release 1.3. For 1.5, set train.batch_size={share * data}."
        )
    devices = draft.given_devices or stated
    set_batch(draft, batch, micro, devices, max(1, devices * data // stated))
    degrees = {"tensor": tensor, "pipeline": stages, "context": context, "expert": expert}
    for key, degree in degrees.items():
        draft[f"parallel.{key}"] = degree
    draft["parallel.sequence"] = tensor > 1 and source.flag("use_seq_parallel")
    if source.flag("enable_parallel_optimizer"):
        _shard_weights(source, draft, stages)
    if source.flag("only_save_strategy"):
        draft["inspect.sharding"] = draft["inspect.dry_run"] = True
    return Batches(stated * (batch if is_full else share), accumulates=rounds > 1 or stages > 1)


def _shard_weights(source: Source, draft: Draft, stages: int) -> None:
    size = source.positive("optimizer_weight_shard_size")
    draft["parallel"] = "hsdp" if size else "fsdp"
    draft.offer("parallel.shard_size", size)
    draft["parallel.reshard"] = source.flag("parallel_optimizer_comm_recompute")
    if stages == 1 and not source.flag("gradient_accumulation_shard"):
        draft["parallel.sync_gradients"] = "step"


def _hardware(source: Source, draft: Draft) -> None:
    target = source.choice("device_target", ("ascend", "gpu", "cpu"), "ascend")
    draft["hardware"] = "cpu" if source.flag("use_cpu") else target.replace("ascend", "auto")
    memory = source.text("max_device_memory", "1024GB")
    if memory != "1024GB" and draft["hardware"] != "cpu":
        draft["hardware.device_memory"] = memory.upper().removesuffix("B")
    workers = source.integer("dataloader_num_workers", 8)
    set_workers(draft, workers, source.positive("prefetch_size"))
    if workers and source.flag("auto_tune"):
        draft["hardware.tune_workers"] = source.positive("autotune_per_step") or 10
    if source.flag("numa_enable"):
        draft["hardware.pin"] = "numa"


def _compilation(source: Source, draft: Draft) -> None:
    """In torch, a graph whose operators are not fused is no faster than eager code."""
    is_graph = source.choice("mode", ("0", "1", "graph_mode", "pynative_mode"), "0")[0] in "0g"
    fuses, saves = source.flag("enable_graph_kernel"), bool(source.raw("save_graphs"))
    if is_graph and (fuses or saves):
        draft["compile.scope"], draft["inspect.graphs"] = "model", saves
        draft["compile.backend"] = "inductor" if fuses else "aot_eager"
