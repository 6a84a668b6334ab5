"""Megatron's KDA and GDN layers on `KdaLayer`: which path a call takes, and the tensor-parallel communication."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from megatron.core.ssm.gated_delta_net.gdn import GatedDeltaNet
from megatron.core.ssm.gated_delta_net.kda import KimiDeltaAttention
from megatron.core.tensor_parallel import mappings
from megatron.core.utils import ensure_params_ready
from torch import Tensor, nn

from yunmo_megatron import ConfigError, Settings
from yunmo_megatron.kda import context_parallel
from yunmo_megatron.kda.gdn import GdnLayer
from yunmo_megatron.kda.kernels import why_not_ours
from yunmo_megatron.kda.layer import KdaLayer, KdaWeights
from yunmo_megatron.kda.runtime import segment_tokens_of
from yunmo_megatron.sequence import Documents, Segment, plan_segments
from yunmo_patches.mcore.fp8.linears import Fp8Linear
from yunmo_patches.mcore.guard import why_not_bypass
from yunmo_patches.mcore.memory.segment_call import SegmentCall, Segmenter
from yunmo_patches.mcore.packing import documents_of
from yunmo_patches.mcore.tp2d.kda import is_on_grid, run_on_grid
from yunmo_patches.mcore.zero_centred_norm import is_zero_centred

type Mixer = KimiDeltaAttention | GatedDeltaNet
Compute = Callable[[KdaLayer, Tensor, Documents | None], Tensor]
"""From the layer, its `[b, s, hidden]` input and the documents, to this tensor-parallel rank's share of the output."""


@dataclass
class KdaPath:
    """A way to compute a KDA layer, which a patch offers through its `settings`."""

    settings: Settings

    def choose(self, mixer: Mixer, call: SegmentCall | None) -> Compute | None:
        """How this path computes the call; None leaves it to the next path, and at last to Megatron's own code."""
        raise NotImplementedError


class AcrossRanks(KdaPath):
    """Context parallelism."""

    def choose(self, mixer: Mixer, call: SegmentCall | None) -> Compute | None:
        group, mode = mixer.pg_collection.cp, self.settings.options["kda_mode"]
        if group.size() == 1:
            return None
        self.settings.mark_fired("spread_kda")
        if reason := why_not_kda_layer(mixer, self.settings):
            if mode == "chunkwise":
                raise ConfigError(
                    f"Chunk-wise {name_of(mixer)} cannot serve a layer with {reason}. Set ulysses.kda_mode=headwise."
                )
            self.settings.note(f"{name_of(mixer)} through Megatron's own all-to-all ({reason})")
            return None
        return lambda layer, x, documents: getattr(context_parallel, mode)(layer, x, group, documents)


class BySegments(KdaPath, Segmenter):
    """The whole layer, one segment of the sequence at a time."""

    def why_not(self, mixer: Mixer) -> str | None:
        """The reason why only the delta rule goes by segments, and not the rest of the layer."""
        if not self.settings.options["whole_layer"]:
            return "as set"
        if is_on_grid(mixer):
            return "two-dimensional tensor parallelism"
        return "context parallelism" if mixer.pg_collection.cp.size() > 1 else why_not_kda_layer(mixer, self.settings)

    def segments(self, mixer: nn.Module, documents: Documents | None, tokens: int) -> list[Segment]:
        if (
            not isinstance(mixer, KimiDeltaAttention | GatedDeltaNet)
            or not segment_tokens_of(mixer)
            or self.why_not(mixer)
        ):
            return []
        gathered = tokens * (mixer.tp_group.size() if mixer.config.sequence_parallel else 1)
        return plan_segments((documents or Documents((0, gathered))).bounds, segment_tokens_of(mixer))

    def choose(self, mixer: Mixer, call: SegmentCall | None) -> Compute | None:
        size = segment_tokens_of(mixer)
        if reason := self.why_not(mixer):
            self.settings.note(f"delta rule only ({reason})")
        if reason or not size:
            return None
        self.settings.mark_fired("segment_whole_layer")
        return partial(_one_segment, call) if call else lambda layer, x, docs: layer.by_segments(x, size, docs)


class WithoutCopies(KdaPath):
    """The whole sequence at once, with no copies between the projections and the kernels."""

    def choose(self, mixer: Mixer, call: SegmentCall | None) -> Compute | None:
        if mixer.pg_collection.cp.size() > 1:
            return None
        fuses = mixer.config.gradient_accumulation_fusion
        if reason := why_not_kda_layer(mixer, self.settings) if fuses else "no gradient-accumulation fusion":
            self.settings.mark_idle("kda_without_copies", reason)
            return None
        self.settings.mark_fired("kda_without_copies")
        if isinstance(mixer, GatedDeltaNet):
            self.settings.note(f"GDN on {kernels_of(mixer, self.settings)}")
        return KdaLayer.__call__


def forward(
    original: Callable[..., Any],
    settings: Settings,
    mixer: Mixer,
    hidden: Tensor,
    args: tuple[object, ...],
    kwargs: dict[str, Any],
) -> tuple[Tensor, Tensor | None]:
    """`mixer.forward(hidden, *args, **kwargs)` on the first of the offered paths that takes it."""
    call = kwargs.pop(SegmentCall.KEYWORD, None)
    paths = (path for kind in (AcrossRanks, BySegments, WithoutCopies) for path in settings.offered(kind))
    compute = next(filter(None, (path.choose(mixer, call) for path in paths)), None)
    if compute is None:
        in_kernel = isinstance(mixer, GatedDeltaNet) or (mixer.two_stage_gates and mixer.use_qk_l2norm)
        if not in_kernel and settings.device == "cuda":
            settings.note("KDA through Megatron's own code takes FLA's kernels here (ours include the L2 norms)")
        return original(mixer, hidden, *args, **kwargs)
    named = dict(zip(("attention_mask", "inference_context", "packed_seq_params"), args, strict=False)) | kwargs
    if named.get("inference_context") is not None:
        if isinstance(mixer, GatedDeltaNet):
            return original(mixer, hidden, *args, **kwargs)
        raise NotImplementedError("Megatron's KDA layer does not support inference.")
    return _run(mixer, hidden, documents_of(named.get("packed_seq_params")), compute), None


def why_not_kda_layer(mixer: Mixer, settings: Settings) -> str | None:
    """What this mixer has that `KdaLayer` cannot compute, if anything."""
    config = mixer.config
    for present, name in (
        (mixer.bias or mixer.conv_bias, "biases"),
        (not mixer.use_qk_l2norm, "unnormalized queries and keys"),
        (mixer.activation not in ("silu", "swish"), "an activation other than SiLU"),
        (config.normalization != "RMSNorm", "a norm other than RMSNorm"),
        (getattr(mixer, "gdn_backend", "fla") != "fla", f"--gdn-kernel-backend {config.gdn_kernel_backend}"),
        (mixer.recompute_gdn or mixer.recompute_norm_out, "selective recompute"),
    ):
        if present:
            return name
    bypassed = (mixer.conv1d, mixer.out_norm) if is_on_grid(mixer) else mixer.children()
    return why_not_bypass(bypassed, settings, in_fp8=True)


def name_of(mixer: Mixer) -> str:
    return "GDN" if isinstance(mixer, GatedDeltaNet) else "KDA"


def kernels_of(mixer: Mixer, settings: Settings) -> str:
    """Whose kernels `chunk_kda` takes for this mixer, as words for the start-up table."""
    if settings.device != "cuda":
        return "the PyTorch reference"
    device = torch.device("cuda", torch.cuda.current_device())
    reason = why_not_ours(device, mixer.config.params_dtype, mixer.key_head_dim, mixer.value_head_dim)
    return f"FLA's kernels ({reason})" if reason else "our kernels"


def _one_segment(call: SegmentCall, layer: KdaLayer, x: Tensor, documents: Documents | None) -> Tensor:
    call.accept(documents)
    out, call.handed_on = layer.one_segment(x, call.whole, call.segment, call.carried)
    return out


def _run(mixer: Mixer, hidden: Tensor, documents: Documents | None, compute: Compute) -> Tensor:
    """`[s, b, hidden]` to the same, with the tensor-parallel communication done once, around the whole layer."""
    group, scattered = mixer.tp_group, mixer.config.sequence_parallel
    ensure_params_ready(mixer.parameters())  # the sub-modules' hooks, which would wait for these, do not run
    layer = _as_kda_layer(mixer)
    if is_on_grid(mixer):
        return run_on_grid(mixer, layer, hidden, lambda between, x: compute(between, x, documents))
    if scattered:
        hidden = mappings.gather_from_sequence_parallel_region(hidden, tensor_parallel_output_grad=True, group=group)
    elif group.size() > 1:
        hidden = mappings.copy_to_tensor_model_parallel_region(hidden, group)
    out = compute(layer, hidden.transpose(0, 1).contiguous(), documents).transpose(0, 1).contiguous()
    if scattered:
        return mappings.reduce_scatter_to_sequence_parallel_region(out, group)
    return mappings.reduce_from_tensor_model_parallel_region(out, group) if group.size() > 1 else out


def _as_kda_layer(mixer: Mixer) -> KdaLayer:
    def replicated(weight: Tensor) -> Tensor:
        if mixer.config.sequence_parallel or mixer.tp_group.size() == 1:  # Megatron then sums the gradient itself
            return weight
        return mappings.copy_to_tensor_model_parallel_region(weight, mixer.tp_group)

    in_proj, gates, is_kda = mixer.in_proj, list[Tensor](), isinstance(mixer, KimiDeltaAttention)
    if is_kda and mixer.two_stage_gates:
        gates = [replicated(mixer.f_a_proj.weight), mixer.f_b_proj.weight]
        gates += [replicated(mixer.g_a_proj.weight), mixer.g_b_proj.weight]
    weights = KdaWeights(
        in_proj.weight,
        mixer.beta_proj.weight if is_kda else None,
        mixer.conv1d.weight,
        mixer.A_log,
        mixer.dt_bias,
        1 + mixer.out_norm.weight.float() if is_zero_centred(mixer.out_norm) else mixer.out_norm.weight,
        mixer.out_proj.weight,
        *gates,
    )
    shared: dict[str, Any] = {
        "weights": weights,
        "norm_eps": mixer.config.layernorm_epsilon,
        "kernel": mixer.gated_delta_rule if is_kda or segment_tokens_of(mixer) else None,
        "quantizer": in_proj.quantizer if isinstance(in_proj, Fp8Linear) else None,
    }
    if is_kda:
        return KdaLayer(**shared, safe_gate=mixer.config.kda_safe_gate, lower_bound=mixer.config.kda_lower_bound)
    return GdnLayer(**shared, key_width=mixer.key_head_dim)
