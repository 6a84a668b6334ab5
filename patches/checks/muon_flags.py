"""Megatron's optimizer flags under `muonclip`: each is mapped to an option or refused, never ignored."""

import sys
from argparse import Namespace

from megatron.core.extensions.transformer_engine import HAVE_TE

from yunmo_megatron import ConfigError, Patch, Settings
from yunmo_patches.mcore.arguments import refuse, refuse_sharded_weights, typed

_COEFFICIENTS = {"simple": "keller", "polar_express": "polar_express"}
_ALREADY_SO = {"muon-scalar-optimizer": "adam", "muon-scale-mode": "spectral", "qk-clip-alpha": 0.5}


def fit_arguments(args: Namespace, settings: Settings, patch: Patch) -> None:
    """Leaves the values in force in `settings.state["options"]`."""
    refuse_sharded_weights(args, settings)
    refuse(args, settings, *patch.refuses)
    if typed("optimizer") and args.optimizer not in ("muon", "dist_muon"):
        raise ConfigError(f"--optimizer {args.optimizer} contradicts the patch 'muonclip'. Drop one of the two.")
    mapped = {flag for option in patch.options.values() for flag in option.flags} | {"muon-coefficient-type"}
    for flag in (word[2:].partition("=")[0] for word in sys.argv[1:] if word.startswith(("--muon-", "--qk-clip"))):
        if flag not in mapped and (flag not in _ALREADY_SO or _value(args, flag) != _ALREADY_SO[flag]):
            raise ConfigError(
                f"--{flag} belongs to Megatron's own Muon, and has no counterpart in 'muonclip'. Drop it; "
                "`yunmo explain muonclip` lists the options."
            )

    options = dict(settings.options)
    from_flags = {}
    for name, option in patch.options.items():
        if any(map(typed, option.flags)):
            own = options[name] if len(option.flags) > 1 else [options[name]]
            values = [_value(args, f) if typed(f) else value for f, value in zip(option.flags, own, strict=True)]
            from_flags[name] = option.convert(values if len(values) > 1 else values[0], f"--{option.flags[0]}")
    if typed("muon-coefficient-type"):
        if args.muon_coefficient_type not in _COEFFICIENTS:
            raise ConfigError(f"With 'muonclip', --muon-coefficient-type is one of {', '.join(_COEFFICIENTS)}.")
        from_flags["newton_schulz_coefficients"] = _COEFFICIENTS[args.muon_coefficient_type]
    for name, value in from_flags.items():
        if name in settings.given and value != options[name]:
            raise ConfigError(f"muonclip.{name} is {options[name]}, but a flag says {value}. Drop one of the two.")
    settings.state["options"] = options = options | from_flags

    args.use_distributed_optimizer |= args.optimizer == "dist_muon"
    args.optimizer, args.lr, args.weight_decay = "muonclip", options["lr"], options["weight_decay"]
    args.adam_beta1, args.adam_beta2 = options["adamw_betas"]
    args.adam_eps, args.qk_clip = options["adamw_eps"], False
    # Transformer Engine's core reports its logits only when asked to; ours always can.
    args.log_max_attention_logit = HAVE_TE and settings.device == "cuda" and args.transformer_impl != "local"


def _value(args: Namespace, flag: str) -> object:
    return getattr(args, flag.replace("-", "_"))
