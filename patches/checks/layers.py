"""Checks of what a model's layers are asked to do: hybrids, the core attention, and MLA."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Iterator
from typing import TYPE_CHECKING

from yunmo_megatron import Options, Run
from yunmo_megatron.model.geometry import window_sides

if TYPE_CHECKING:
    from megatron.core.transformer import TransformerConfig

    from yunmo_megatron.planning.stage import Stage

STOCK_CORE_INSTEAD = "Use --no-patch attention-init, or --transformer-impl transformer_engine."


def hybrid_problems(run: Run, options: Options) -> Iterator[str]:
    keys, values = run.args.linear_num_key_heads, run.args.linear_num_value_heads
    if "G" in run.geometry.symbols and (min(keys, values) < 1 or values % keys):
        yield f"Gated DeltaNet's {values} --linear-num-value-heads must be a multiple of its {keys} key heads."
    backend, deterministic = run.args.gdn_kernel_backend, run.args.deterministic_mode
    if "G" in run.geometry.symbols and run.packing_flag and (deterministic or backend == "torch"):
        cause = "--deterministic-mode" if deterministic else "--gdn-kernel-backend torch"
        yield f"With {cause}, Gated DeltaNet cannot take packed documents. Drop that, or {run.packing_flag}."
    elif "G" in run.geometry.symbols and deterministic and backend == "fla":
        yield "With --deterministic-mode, Megatron's Gated DeltaNet needs --gdn-kernel-backend torch. Add that."
    if not run.geometry.hybrid or "*" not in run.geometry.symbols:
        return
    if "+" in run.geometry.symbols:
        yield "Megatron cannot build a hybrid with both * and + layers. Use one kind of attention."
    elif run.args.multi_latent_attention and run.args.position_embedding_type == "rope" and not run.backend.uses_te:
        yield "With --multi-latent-attention, Megatron gives * layers no rotary embedding. Drop the flag."


def kda_problems(run: Run, options: Options) -> Iterator[str]:
    """What Megatron would find only as it builds the layer, or in the second step."""
    args = run.args
    if "K" not in run.geometry.symbols or run.own_script:
        return
    unequal = "KDA needs --linear-{} ({}) and --linear-{} ({}) to be equal. Set both."
    if args.linear_num_key_heads != args.linear_num_value_heads:
        yield unequal.format("num-key-heads", args.linear_num_key_heads, "num-value-heads", args.linear_num_value_heads)
    if args.linear_key_head_dim != args.linear_value_head_dim:
        yield unequal.format("key-head-dim", args.linear_key_head_dim, "value-head-dim", args.linear_value_head_dim)
    if run.geometry.model.kda_two_stage_gates and args.normalization == "LayerNorm" and args.overlap_grad_reduce:
        yield (
            "With model.kda_two_stage_gates, KDA never reads the bias of its output norm, and --overlap-grad-reduce "
            "would wait for its gradient. Use --normalization RMSNorm, or drop --overlap-grad-reduce."
        )


def activation_problems(run: Run, options: Options) -> Iterator[str]:
    args = run.args
    fuses_the_bias = args.add_bias_linear and args.bias_gelu_fusion
    has_dense_mlp = "-" in run.geometry.symbols or args.moe_shared_expert_intermediate_size
    if args.quick_geglu and fuses_the_bias and has_dense_mlp and not run.own_script:
        yield "Megatron fuses the bias with --quick-geglu only in routed experts. Add --no-bias-gelu-fusion."


def missing_from_fused_core(config: TransformerConfig | Namespace) -> str | None:
    """The maths that Megatron's config, or its flags, ask of the core attention and that ours lacks."""
    for asked, name in (
        (window_sides(config.window_size)[1] != 0, "--window-size that reaches later tokens"),
        (config.attn_logit_softcapping is not None, "logit soft-capping"),
        (config.softmax_type != "vanilla", f"--softmax-type {config.softmax_type}"),
    ):
        if asked:
            return name
    return None


def why_te_core_stays(config: TransformerConfig | Namespace) -> str | None:
    """On Transformer Engine's layers: why our core attention cannot take the place of theirs, if so."""
    for asked, name in (
        (getattr(config, "fp8_dot_product_attention", False), "attention in FP8"),
        (config.dynamic_context_parallel, "--dynamic-context-parallel"),
        (config.qk_clip or config.log_max_attention_logit, "Megatron's own tracking of logits"),
        (config.batch_invariant_mode, "--batch-invariant-mode"),
    ):
        if asked:
            return name
    return missing_from_fused_core(config)


def attention_problems(run: Run, options: Options) -> Iterator[str]:
    args, mesh, symbols = run.args, run.mesh, run.geometry.symbols
    if args.reset_attention_mask and run.own_script:
        yield (
            "A script's --reset-attention-mask builds an S x S mask. --dataloader-inter-document-masking keeps "
            "documents apart without one."
        )
    has_our_core = not (run.backend.uses_te or run.own_script) and {"*", "+"} & set(symbols)
    if has_our_core and (missing := missing_from_fused_core(args)):
        yield f"The fused core attention has no {missing}. {STOCK_CORE_INSTEAD}"
    if "+" in symbols and run.geometry.model.mla_latent_norm_eps is not None and args.qk_layernorm:
        yield "model.mla_latent_norm_eps and --qk-layernorm both normalize MLA's latents. Drop one."
    if options["segment_tokens"]:
        for flag in (
            name for name in ("attention-dropout", "delay-wgrad-compute") if vars(args)[name.replace("-", "_")]
        ):
            yield f"attention-init.segment_tokens cannot work with --{flag}. Set one of the two to 0, or drop it."
        if mesh.context > 1 or mesh.sequence_shards > 1:
            yield (
                "attention-init.segment_tokens needs whole documents on each rank. With context or sequence "
                "parallelism, set it to 0; ulysses.head_groups bounds the memory there."
            )


def estimate_attention(stage: Stage, options: Options) -> None:
    stage.execution.stores_attention_logits = False
    run, segment = stage.run, int(options["segment_tokens"])
    if run.packing_flag and 0 < segment < stage.tokens:
        stage.execution.mixer_segment_tokens |= dict.fromkeys("*+", segment)
    elif 0 < segment < run.args.seq_length and not run.backend.uses_te:
        stage.execution.mixer_segment_tokens |= dict.fromkeys("*+", segment * run.args.micro_batch_size)
        args, geometry = run.args, run.geometry
        widths = {
            "*": 2 * geometry.groups * geometry.head_width,
            "+": geometry.heads * (args.qk_head_dim + args.qk_pos_emb_head_dim + args.v_head_dim),
        }
        earlier = (args.seq_length - segment) * args.micro_batch_size * max(widths.get(s, 0) for s in stage.layers)
        stage.execution.extra_device_bytes += 2 * earlier * run.precision.element_bytes / run.mesh.tensor
