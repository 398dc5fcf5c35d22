"""config.json, from a GGUF header."""

import importlib.metadata
import re
from typing import Any

from sglang_cohere.spec import GLOBAL, SLIDING, ConfigError, parse_spec
from sglang_cohere.weights.errors import CheckpointError
from sglang_cohere.weights.gguf.files import MODEL_TYPES
from sglang_cohere.weights.gguf.header import Header
from sglang_cohere.weights.gguf.names import checkpoint_tensors

FLOAT_TYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
_END_OF_TURN = "<|END_OF_TURN_TOKEN|>"
_REQUIRED_KEYS = {
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_hidden_layers": "block_count",
    "num_attention_heads": "attention.head_count",
    "max_position_embeddings": "context_length",
}
# The spec refuses these.
_RARE_KEYS = {
    "swiglu_clamp_exp": "swiglu_limit",
    "swiglu_clamp_shexp": "swiglu_limit",
    "final_logit_softcapping": "final_logit_softcapping",
}
_GATING = {0: "sigmoid", 1: "softmax", 2: "sigmoid"}


def config_of(header: Header) -> dict[str, Any]:
    try:
        config = _model_config(header) | _token_ids(header.fields) | _storage_config(header)
        config["was_vision_model"] = _was_vision_model(header.fields)
        parse_spec(config)
    except KeyError as error:
        raise CheckpointError(f"This GGUF file lacks {error}. Convert it again.") from None
    except (ArithmeticError, AttributeError, IndexError, TypeError) as error:
        raise CheckpointError(f"This GGUF file's header is malformed: {error!r}.") from error
    except ConfigError as error:
        raise CheckpointError(f"This GGUF file's header is refused as a config: {error}") from None
    return config


def _model_config(header: Header) -> dict[str, Any]:
    fields = header.fields
    tensors = header.tensors
    architecture = fields["general.architecture"]
    model_type = MODEL_TYPES[architecture]
    own = f"{architecture}."
    config = {key: fields[own + name] for key, name in _REQUIRED_KEYS.items()}
    heads = config["num_attention_heads"]
    # The defaults are llama.cpp's.
    config |= {
        "architectures": [f"{model_type.title().replace('_', '')}ForCausalLM"],
        "model_type": model_type,
        # Without it, transformers takes any large tokenizer for a faulty one of Mistral's.
        "transformers_version": importlib.metadata.version("transformers"),
        "vocab_size": tensors["token_embd.weight"].shape[0],
        "num_key_value_heads": fields.get(own + "attention.head_count_kv", heads),
        "head_dim": tensors["blk.0.attn_q.weight"].shape[0] // max(heads, 1),
        "rope_theta": fields.get(own + "rope.freq_base", 10000.0),
        "logit_scale": fields.get(own + "logit_scale") or 1.0,
        "use_qk_norm": "blk.0.attn_q_norm.weight" in tensors,
        "tie_word_embeddings": "output.weight" not in tensors,
    }
    # A factor with no type means linear scaling.
    factor = fields.get(own + "rope.scaling.factor", fields.get(own + "rope.scale_linear", 1))
    scaling = fields.get(own + "rope.scaling.type", "none" if factor in (0, 1) else "linear")
    if scaling != "none":
        config["rope_scaling"] = {"rope_type": scaling}
    config |= {
        key: fields[own + name] for name, key in _RARE_KEYS.items() if fields.get(own + name)
    }
    if not fields.get(own + "attention.causal", True):
        config["is_causal"] = False
    # llama.cpp's converter derives the rotary width from the hidden size, whatever head_dim is.
    rotary = fields.get(own + "rope.dimension_count", config["head_dim"])
    if rotary not in (config["head_dim"], config["hidden_size"] // max(heads, 1)):
        config["rotary_pct"] = rotary / config["head_dim"]
    if eps := fields.get(own + "attention.layer_norm_rms_epsilon"):
        config["rms_norm_eps"] = eps
    else:
        config["layer_norm_eps"] = fields[own + "attention.layer_norm_epsilon"]
    if model_type != "cohere":
        config["sliding_window"] = fields[own + "attention.sliding_window"]
        pattern = fields.get(own + "attention.sliding_window_pattern", 4)
        if isinstance(pattern, list):
            config["layer_types"] = [SLIDING if slides else GLOBAL for slides in pattern]
        else:
            config["sliding_window_pattern"] = pattern
    return config | (_experts_config(fields, own, config) if model_type == "cohere2_moe" else {})


def _experts_config(fields: dict[str, Any], own: str, config: dict[str, Any]) -> dict[str, Any]:
    if fields.get(own + "nextn_predict_layers") or fields.get(
        own + "expert_weights_scale", 0
    ) not in (0, 1):
        raise ConfigError("prediction layers and scaled expert weights are not supported.")
    experts = {
        "num_experts": fields[own + "expert_count"],
        "num_experts_per_tok": fields[own + "expert_used_count"],
        "num_shared_experts": fields.get(own + "expert_shared_count", 0),
        "intermediate_size": fields[own + "expert_feed_forward_length"],
        "prefix_dense_intermediate_size": config["intermediate_size"],
        "first_k_dense_replace": fields[own + "leading_dense_block_count"],
        "norm_topk_prob": fields.get(own + "expert_weights_norm", False),
        "expert_selection_fn": _GATING[fields.get(own + "expert_gating_func", 0)],
    }
    if period := config.get("sliding_window_pattern"):
        # For this architecture, llama.cpp opens each period with the global layer.
        layers = range(config["num_hidden_layers"])
        experts["layer_types"] = [SLIDING if index % period else GLOBAL for index in layers]
    return experts


def _was_vision_model(fields: dict[str, Any]) -> bool:
    """The converter puts a tower into a file of its own, and leaves only these traces."""
    about = [value for key, value in fields.items() if key.startswith("general.")]
    return bool(re.search(r"(?i)\bvision\b|image-text-to-text", repr(about)))


def _token_ids(fields: dict[str, Any]) -> dict[str, Any]:
    bos, padding, *ends = (
        fields.get(f"tokenizer.ggml.{name}_token_id") for name in ("bos", "padding", "eos", "eot")
    )
    # A file names one end of text, which need not be the token that ends a chat turn.
    if _END_OF_TURN in (tokens := fields.get("tokenizer.ggml.tokens", [])):
        ends.append(tokens.index(_END_OF_TURN))
    stops = sorted({token for token in ends if token is not None})
    return {"bos_token_id": bos, "pad_token_id": padding, "eos_token_id": stops or None}


def _storage_config(header: Header) -> dict[str, Any]:
    matrices = {
        name.removesuffix(".weight"): tensor.kind
        for name, tensor in checkpoint_tensors(header).items()
        if name.endswith(".weight") and "norm" not in name
        # llama.cpp keeps routers in F32.
        if not (name.endswith("mlp.gate.weight") and tensor.kind == "F32")
    }
    quantised = {module: kind for module, kind in matrices.items() if kind not in FLOAT_TYPES}
    if len(kinds := set(matrices.values())) == 1 and not quantised:
        return {"dtype": FLOAT_TYPES[kinds.pop()]}
    return {
        "dtype": "bfloat16",
        "quantization_config": {"quant_method": "gguf", "types": quantised},
    }
