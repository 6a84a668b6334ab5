"""A model's layers and sizes, read from Megatron's flags without building the model."""

from __future__ import annotations

import ast
from argparse import Namespace
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from yunmo_megatron.config import ModelGeometry
from yunmo_megatron.errors import ConfigError

MAX_LAYERS = 10_000


@dataclass(frozen=True, kw_only=True)
class Geometry:
    """Widths are in channels. Sizes that only one kind of layer has are read from `args`."""

    args: Namespace
    model: ModelGeometry
    layers: str
    """A symbol for each layer, as in `--hybrid-layer-pattern`. A GPT layer is two: its attention, and its MLP."""
    mtp_layers: str
    """The same for the layers of multi-token prediction, all depths together."""
    mtp_depth: int
    hybrid: bool
    hidden: int
    heads: int
    groups: int
    """Key-value heads."""
    head_width: int
    ffn: int
    expert_ffn: int
    vocabulary: int
    """0 if only the tokenizer knows."""
    windows: tuple[int | None, ...] = ()
    """For each layer as Megatron's flags count them: the tokens that its queries see, if a window limits them."""

    @classmethod
    def of(cls, args: Namespace, model: ModelGeometry) -> Geometry:
        """From Megatron's parsed flags, before or after its validation, and a recipe's `model` section."""
        pattern = args.hybrid_layer_pattern or getattr(args, "hybrid_override_pattern", None) or ""
        main_pattern, *mtp_patterns = pattern.split("/")
        layer_count = len(main_pattern) if pattern else args.num_layers or args.encoder_num_layers
        hidden, heads = args.hidden_size, args.num_attention_heads
        for flag, value in (("hidden-size", hidden), ("num-attention-heads", heads), ("num-layers", layer_count)):
            require_positive(flag, value)
        if layer_count > MAX_LAYERS or (args.mtp_num_layers or 0) > MAX_LAYERS:
            raise ConfigError(f"A model may have at most {MAX_LAYERS:,} layers. Check --num-layers.")
        layers = main_pattern.replace("|", "") if pattern else _gpt_layers(args, layer_count)
        mtp_depth = len(mtp_patterns) or args.mtp_num_layers or 0
        ffn = args.ffn_hidden_size or (int(hidden * 8 / 3 / 64) * 64 if args.swiglu else 4 * hidden)
        return cls(
            args=args,
            model=model,
            layers=layers,
            mtp_layers="".join(mtp_patterns) if pattern else layers[-2:] * mtp_depth,
            mtp_depth=mtp_depth,
            hybrid=bool(pattern),
            hidden=hidden,
            heads=heads,
            groups=(args.num_query_groups or 1) if args.group_query_attention else heads,
            head_width=args.kv_channels or hidden // heads,
            ffn=ffn,
            expert_ffn=args.moe_ffn_hidden_size or ffn,
            vocabulary=args.vocab_size or getattr(args, "padded_vocab_size", None) or 0,
            windows=_windows(args, len(layers) if pattern else layer_count),
        )

    @property
    def symbols(self) -> list[str]:
        """The kinds of layer that the model has, each once."""
        return list(dict.fromkeys(self.layers + self.mtp_layers))

    @property
    def symbols_per_layer(self) -> int:
        """How many of `layers` make one layer as Megatron's flags count them."""
        return 1 if self.hybrid else 2

    @property
    def pattern_parts(self) -> list[str]:
        """The hybrid pattern, split where the user has marked pipeline stages with `|`; else one part."""
        return (self.args.hybrid_layer_pattern or "").partition("/")[0].split("|")

    def mlp_weights(self, width: int) -> int:
        """The weights of an MLP whose inner layer has `width` channels."""
        return self.hidden * width * (3 if self.args.swiglu or self.args.quick_geglu else 2)

    def first_mlp_weight(self, width: int) -> int:
        """The entries of that MLP's first matrix, which also holds its gate."""
        return self.mlp_weights(width) - self.hidden * width


def require_positive(flag: str, value: int | None) -> None:
    if (value or 0) < 1:
        raise ConfigError(f"--{flag} must be set, and positive. To start from a whole model, use --recipe tiny.")


def window_sides(size: str | Sequence[int] | None) -> tuple[int, int]:
    """From `--window-size`, parsed or not: how many earlier and later tokens a query sees. -1 means all."""
    try:
        left, right = map(int, size.strip("()").split(",") if isinstance(size, str) else size or (-1, 0))
    except ValueError:
        raise ConfigError(
            f"--window-size takes the earlier and the later tokens, as in 4095,0. Got {size!r}."
        ) from None
    return left, right


def window_tokens(size: str | Sequence[int] | None) -> int | None:
    """From `--window-size`: the tokens up to a query that it sees, itself included. None means all."""
    left = window_sides(size)[0]
    return left + 1 if left >= 0 else None


def _windows(args: Namespace, count: int) -> tuple[int | None, ...]:
    window, frequency = window_tokens(args.window_size), args.window_attn_skip_freq
    if window is None or frequency is None:
        return (window,) * count
    slides = _marks("window-attn-skip-freq", frequency, count, lambda index, period: (index + 1) % period != 0)
    return tuple(window if own else None for own in slides)


def per_layer_values(value: str | int | list[int]) -> int | list[int]:
    """A flag such as `--moe-layer-freq`: a period, or a list with a value for each layer."""
    return _evaluate(ast.parse(value, mode="eval").body) if isinstance(value, str) else value


def _gpt_layers(args: Namespace, count: int) -> str:
    mixer = "+" if args.multi_latent_attention else "*"
    if not args.num_experts:
        return f"{mixer}-" * count
    has_experts = _marks("moe-layer-freq", args.moe_layer_freq, count, lambda index, period: index % period == 0)
    return "".join(mixer + ("E" if experts else "-") for experts in has_experts)


def _marks(flag: str, given: str | int | list[int], count: int, periodic: Callable[[int, int], bool]) -> Sequence[int]:
    """A 0 or 1 for each layer, from a flag that takes a period or a list of those."""
    try:
        value = per_layer_values(given)
        marks = value if isinstance(value, list) else [int(periodic(index, value)) for index in range(count)]
    except (ValueError, SyntaxError, TypeError, ZeroDivisionError, RecursionError):
        marks = []
    if len(marks) != count or not set(marks) <= {0, 1}:
        raise ConfigError(
            f"--{flag} must be a positive number, or a list with a 0 or 1 for each of the {count} layers, "
            f"such as '[0]*1+[1]*{count - 1}'. Got {given!r:.60}."
        )
    return marks


def _evaluate(node: ast.expr) -> int | list[int]:
    """The value of an expression of whole numbers, lists, `+` and `*`, which Megatron would pass to `eval`."""
    match node:
        case ast.Constant(int(value)):
            return value
        case ast.List(items):
            return [int(ast.literal_eval(item)) for item in items]
        case ast.BinOp(left, ast.Add() | ast.Mult() as operator, right):
            first, second = _evaluate(left), _evaluate(right)
            if isinstance(operator, ast.Add):
                return first + second  # type: ignore[operator]
            sizes = [len(factor) if isinstance(factor, list) else factor for factor in (first, second)]
            if sizes[0] * sizes[1] <= MAX_LAYERS:
                return first * second  # type: ignore[operator]
    raise ValueError(ast.dump(node))
