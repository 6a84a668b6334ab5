"""Rotary embeddings: between transformers' `rope_parameters` and Megatron's flags, for attention and for MLA."""

import math
from collections.abc import Mapping
from typing import Any

from yunmo_megatron.model.families.family import FlagReader, refuse_import

Rope = Mapping[str, Any]
_LLAMA3_SCALING = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
"""The parameters of Llama 3's rotary scaling that Megatron fixes. It has a flag only for the factor."""
_BETAS = {"beta_fast": 32.0, "beta_slow": 1.0}
"""YaRN's defaults, in transformers and in Megatron."""


def rotary_flags(rope: Rope, positions: int, *, hybrid: bool = False) -> dict[str, Any]:
    """For ordinary attention.

    Args:
        positions: The config's `max_position_embeddings`.
        hybrid: The model is Megatron's hybrid one, which ignores the flags of Llama 3's scaling.
    """
    flags = _base_flag(rope) | {"position-embedding-type": "rope"}
    match rope["rope_type"]:
        case "default":
            return flags
        case "llama3" if not hybrid and all(rope[key] == value for key, value in _LLAMA3_SCALING.items()):
            return flags | {"use-rope-scaling": True, "rope-scaling-factor": rope["factor"]}
        case "linear" if not rope["factor"] % 1:
            return flags | {"rotary-seq-len-interpolation-factor": int(rope["factor"])}
        case "yarn":
            return flags | {
                "position-embedding-type": "yarn",
                **_yarn_scales(rope, positions),
                **{f"yarn-{key.replace('_', '-')}": value for key, value in yarn_betas(rope).items()},
                "yarn-original-max-position-embeddings": rope["original_max_position_embeddings"],
                "no-yarn-correction-range-round-to-int": not rope.get("truncate", True),
            }
    refuse_import(f"the rotary scaling {dict(rope)}")


def rope_parameters(flags: FlagReader, *, hybrid: bool = False) -> dict[str, Any]:
    """The inverse of `rotary_flags`."""
    flags.require("position-embedding-type", "rope", "yarn")
    flags.accept("rope-type")  # only MLA reads it
    rope = {"rope_type": "default", "rope_theta": float(flags["rotary-base"])}
    if flags["position-embedding-type"] == "yarn":
        flags.accept("yarn-correction-range-round-to-int")
        betas = {key: flags[f"yarn-{key.replace('_', '-')}"] or default for key, default in _BETAS.items()}
        rope |= _yarn_parameters(flags, flags["yarn-original-max-position-embeddings"] or 4096) | betas
        return rope | ({"truncate": False} if flags["no-yarn-correction-range-round-to-int"] else {})
    if hybrid:
        flags.accept("use-rope-scaling", "rope-scaling-factor")
    elif flags["use-rope-scaling"]:
        return rope | {"rope_type": "llama3", "factor": float(flags["rope-scaling-factor"]), **_LLAMA3_SCALING}
    if factor := flags["rotary-seq-len-interpolation-factor"]:
        return rope | {"rope_type": "linear", "factor": float(factor)}
    return rope


def mla_rotary_flags(rope: Rope, positions: int) -> dict[str, Any]:
    """MLA has a rotary embedding of its own. It has no flag for `yarn_betas`, which go in the `model` section."""
    flags = _base_flag(rope) | {"position-embedding-type": "rope"}
    if rope["rope_type"] == "default":
        return flags | {"rope-type": "rope"}
    if rope["rope_type"] != "yarn" or not rope.get("truncate", True):
        refuse_import(f"the rotary scaling {dict(rope)} in MLA")
    original = {"original-max-position-embeddings": rope["original_max_position_embeddings"]}
    return flags | {"rope-type": "yarn"} | _yarn_scales(rope, positions) | original


def mla_rope_parameters(flags: FlagReader, model: Mapping[str, Any]) -> dict[str, Any]:
    """The inverse of `mla_rotary_flags`."""
    flags.require("position-embedding-type", "rope", "yarn", "none")  # with any of these, MLA alone rotates
    rope = {"rope_type": "default", "rope_theta": float(flags["rotary-base"])}
    if flags["rope-type"] == "rope":
        return rope
    betas = {key: float(model[f"mla_yarn_{key}"] or default) for key, default in _BETAS.items()}
    return rope | _yarn_parameters(flags, flags["original-max-position-embeddings"]) | betas


def yarn_betas(rope: Rope) -> dict[str, float]:
    """Those of YaRN's `beta_fast` and `beta_slow` that are not at their defaults."""
    given = {key: float(rope.get(key) or default) for key, default in _BETAS.items()}
    return {key: value for key, value in given.items() if rope["rope_type"] == "yarn" and value != _BETAS[key]}


def older_rope_fields(rope: Rope) -> dict[str, Any]:
    """`rope_parameters` as transformers 4 reads it. Without these it would take the base to be 10,000."""
    scaling = {key: value for key, value in rope.items() if key != "rope_theta"} | {"type": rope["rope_type"]}
    return {"rope_theta": rope["rope_theta"], "rope_scaling": None if rope["rope_type"] == "default" else scaling}


def _base_flag(rope: Rope) -> dict[str, Any]:
    if "rope_type" not in rope:
        refuse_import("rope_parameters that differ from layer to layer")
    if rope.get("partial_rotary_factor", 1) != 1:
        refuse_import("partial_rotary_factor")
    if rope["rope_theta"] % 1:
        refuse_import("a rope_theta that is not a whole number")
    return {"rotary-base": int(rope["rope_theta"])}


def _gain(factor: float, mscale: float) -> float:
    """YaRN's factor on queries and keys (arXiv:2309.00071, equation 22), with DeepSeek's coefficient."""
    return 1 + 0.1 * mscale * math.log(max(factor, 1))


def _yarn_scales(rope: Rope, positions: int) -> dict[str, float]:
    """Megatron always scales the rotated channels by `_gain(mscale) / _gain(mscale_all_dim)`.

    transformers does so only if both are given, and `attention_factor` is not.
    """
    factor = float(rope["factor"] or positions / rope["original_max_position_embeddings"])
    mscale, all_dim, wanted = rope.get("mscale"), rope.get("mscale_all_dim") or 0, rope.get("attention_factor")
    if wanted is None and not all_dim:
        mscale = 1
    elif wanted is not None or not mscale:
        wanted = _gain(factor, 1) if wanted is None else wanted
        if factor <= 1 and wanted != 1:
            refuse_import("YaRN's attention_factor without a factor above 1")
        mscale = round((wanted * _gain(factor, all_dim) - 1) / (_gain(factor, 1) - 1), 12) if factor > 1 else 1
    return {"rotary-scaling-factor": factor, "mscale": float(mscale), "mscale-all-dim": float(all_dim)}


def _yarn_parameters(flags: FlagReader, original_length: int) -> dict[str, Any]:
    factor, mscale, all_dim = (float(flags[flag]) for flag in ("rotary-scaling-factor", "mscale", "mscale-all-dim"))
    rope = {"rope_type": "yarn", "factor": factor, "original_max_position_embeddings": original_length}
    if all_dim:
        rope |= {"mscale": mscale, "mscale_all_dim": all_dim}
    if not (mscale and all_dim) and (mscale, all_dim) != (1, 0):
        rope["attention_factor"] = _gain(factor, mscale) / _gain(factor, all_dim)
    return rope
