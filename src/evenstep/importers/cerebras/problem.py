"""The model and the data. The file has a model's sizes, and the script that is run has its kind."""

from evenstep.importers.common import set_gpt
from evenstep.importers.draft import Draft
from evenstep.importers.source import Source

_POSITIONS = ("learned", "rotary")
_FEED_FORWARD = {"gelu": "gelu", "gelu_new": "gelu", "swiglu": "swiglu"}
_NORMS = {"layernorm": "layer", "rmsnorm": "rms"}


def convert(source: Source, draft: Draft) -> None:
    is_text = source.text("train_input.data_processor", "").lower().startswith("gpt")
    if is_text:
        draft["data"], draft["task"] = "text", "causal_lm"
        draft.require("data.path", "Evenstep cannot read HDF5 tokens. Give the texts themselves.")
        draft.offer("data.context", source.count("model.max_position_embeddings", None))
        draft.differ("Validation data is held out of the training data. See data.val_path.")
    else:
        draft.require("data", "Evenstep cannot run Model Zoo's data processors.")
    if is_text and _fits_gpt(source):
        set_gpt(draft, _shape(source))
    elif source.text("model.name", "") == "fc_mnist":
        draft["model"] = "mlp"
        layers = [source.count("model.hidden_size", 50)] * min(source.count("model.depth", 10), 999)
        draft["model.hidden"] = [int(n) for n in source.numbers("model.hidden_sizes")] or layers
        draft["model.activation"] = source.text("model.activation_fn", "relu")
        draft["model.dropout"] = source.number("model.dropout", 0.0)
    else:
        draft.require("model", "No built-in model has this architecture. See model=custom.")
    if "model.loss_weight" in source or "model.lm_loss_weight" in source:
        draft.differ("The loss is the mean over the step's targets, without the file's weight.")


def _kinds(source: Source) -> tuple[str, str, str]:
    return (
        source.text("model.position_embedding_type", "learned"),
        source.text("model.nonlinearity", "gelu"),
        source.text("model.norm_type", "layernorm"),
    )


def _fits_gpt(source: Source) -> bool:
    positions, feed_forward, norm = _kinds(source)
    is_known = positions in _POSITIONS and feed_forward in _FEED_FORWARD and norm in _NORMS
    return is_known and "model.hidden_size" in source and not source.below("model.moe")


def _shape(source: Source) -> dict[str, object]:
    positions, feed_forward, norm = _kinds(source)
    width, inner = source.count("model.hidden_size", 768), source.count("model.filter_size", 3072)
    return {
        "layers": source.count("model.num_hidden_layers", 12),
        "heads": source.count("model.num_heads", 12),
        "kv_heads": source.count("model.extra_attention_params.num_kv_groups", None),
        "width": width,
        "feed_forward_width": None if inner == 4 * width else inner,
        "dropout": source.number("model.dropout_rate", 0.1),
        "bias": source.flag("model.use_ffn_bias", True),
        "tie_embeddings": source.flag("model.share_embedding_weights", True),
        "positions": positions,
        "feed_forward": _FEED_FORWARD[feed_forward],
        "norm": _NORMS[norm],
    }
