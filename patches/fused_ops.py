"""Fuse norms, rotary, SwiGLU, experts, the KDA layer, weight gradients and the optimizer's passes, without apex."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from yunmo_megatron import Option, Patch, Settings
from yunmo_patches import ATTENTION, DATA_PARALLEL, FLA, KDA, LIGER, MEGATRON, MLP, MODEL, VALIDATE_ARGS

if TYPE_CHECKING:
    from torch import Tensor

patch = Patch(
    "fused-ops",
    default=True,
    device="cuda",
    order=30,
    requires=["compat"],
    supports=MEGATRON | FLA | LIGER,
    precedes=MODEL,
    options={
        "grouped_experts": Option(True, "A rank's experts run as one grouped matrix product"),
        "swiglu_in_products": Option(True, "On Hopper, a dense block's activation runs inside its matrix products"),
    },
)
patch.uses("liger_kernel.ops.rms_norm:rms_norm_forward", "casting_mode", "row_mode")
patch.uses("liger_kernel.ops.fused_add_rms_norm:_fused_add_rms_norm_backward_kernel")
patch.uses("megatron.core.transformer.attention:SelfAttention._has_qk_norm")
_MOE = "megatron.core.transformer.moe"

# With this in the place of apex's extension, Megatron's linear layers and embedding add to the fp32 buffer.
patch.alias(
    "fused_weight_gradient_mlp_cuda",
    "yunmo_patches.mcore.platform.weight_gradient",
    importers=["megatron.core.tensor_parallel.layers"],
)


@patch.before(VALIDATE_ARGS, "args", proof=False)
def compile_only_what_fuses_something(arguments: dict[str, Any], settings: Settings) -> None:
    """Without bias and dropout, the compiled residual step is a single addition."""
    args = arguments["args"]
    args.bias_dropout_fusion &= args.add_bias_linear or args.hidden_dropout > 0


@patch.before(VALIDATE_ARGS, "args", proof=False)
def notice_fsdp(arguments: dict[str, Any], settings: Settings) -> None:
    """It gathers weights, and makes their gradient buffers, in hooks that the paths here would go around."""
    settings.state["fsdp"] = arguments["args"].use_megatron_fsdp or arguments["args"].use_torch_fsdp2


@patch.after(f"{DATA_PARALLEL}.__init__", proof=False)
def mark_weights_whose_hooks_only_add(wrapper: Any, settings: Settings) -> None:
    """Unless it overlaps the reduction, this wrapper's hook has nothing to do for a gradient already added."""
    from megatron.core.transformer.moe.experts import SequentialMLP

    for module in wrapper.modules():
        if isinstance(module, SequentialMLP):
            module.yunmo_hooks_wait = wrapper.ddp_config.overlap_grad_reduce


@patch.wrap("megatron.training.kernel_warmup:warmup_training_kernels", proof=False)
@patch.wrap("megatron.training.initialize:_warmup_jit_function", proof=False)
def skip_the_warm_up(original: Callable[..., None], settings: Settings, *args: Any, **kwargs: Any) -> None:
    """It compiles functions that are not used, on tensors as long as the whole sequence."""


@patch.wrap("megatron.core.models.common.embeddings.rope_utils:_apply_rotary_pos_emb_bshd")
def rotate_in_one_kernel(
    original: Callable[..., Tensor], settings: Settings, t: Tensor, freqs: Tensor, *args: Any, **kwargs: Any
) -> Tensor:
    from yunmo_megatron.fused.rotary import rotate

    others = [value for name, value in kwargs.items() if name != "mscale"]
    if args or any(others) or not t.is_cuda or t.dim() != 4 or freqs.shape[:3] != (len(t), 1, 1):
        return original(t, freqs, *args, **kwargs)  # interleaved, inverse or multimodal
    return rotate(t, freqs.flatten(1), kwargs.get("mscale", 1.0))


# Through the seam that Megatron has for Transformer Engine's fused QKV rotary.
@patch.rewrite(
    f"{ATTENTION}.forward_pre_attn_and_core_attn",
    "qkv_linear_manager = off_interface(self.offload_qkv_linear, hidden_states, 'qkv_linear')",
    before="split_qkv &= not rotates_while_splitting(self, rotary_pos_emb, inference_context, packed_seq_params)",
    proof=False,
)
def rotates_while_splitting(settings: Settings, layer: Any, tables: Any, inference: Any, packing: Any) -> bool:
    from yunmo_patches.mcore.attention.rotary import has_plain_rotary

    plain_call = inference is None and packing is None and "rotary-variable-seq" not in settings.patches
    return plain_call and has_plain_rotary(layer, tables)


@patch.rewrite(
    f"{ATTENTION}.forward_pre_attn_and_core_attn",
    "apply_fused_qkv_rotary_pos_emb(mixed_qkv, q_pos_emb, k_pos_emb, qkv_split_arg_list)",
    becomes="apply_fused_qkv_rotary_pos_emb(mixed_qkv, q_pos_emb, k_pos_emb, qkv_split_arg_list) "
    "if self.config.fused_single_qkv_rope else split_qkv_and_rotate(self, mixed_qkv, q_pos_emb)",
)
def split_qkv_and_rotate(settings: Settings, layer: Any, mixed: Tensor, table: Tensor) -> tuple[Tensor, ...]:
    from yunmo_megatron.fused.rotary import split_and_rotate

    width, scale = layer.hidden_size_per_attention_head, layer._yarn_concentration_factor
    return split_and_rotate(mixed, table.flatten(1), width, scale)


@patch.rewrite(
    "megatron.core.tensor_parallel.layers:EmbeddingWithGradAccumulationFusion.backward",
    "main_grad.add_(torch.ops.aten.embedding_dense_backward(grad_output, ids, weight.shape[0], -1, False))",
    becomes="add_embedding_gradient(main_grad, grad_output, ids)",
)
def add_embedding_gradient(settings: Settings, total: Tensor, gradient: Tensor, ids: Tensor) -> None:
    """For more tokens than its own kernel takes, stock builds a gradient as large as the whole table."""
    from yunmo_megatron.fused.rows import add_rows

    add_rows(total, gradient.flatten(0, -2), ids.flatten())


@patch.rewrite(
    "megatron.core.distributed.param_and_grad_buffer:_ParamAndGradBuffer.scale_gradients",
    "self.grad_data *= buffer_scale",
    becomes="scale_buffer(self.grad_data, buffer_scale)",
)
def scale_buffer(settings: Settings, buffer: Tensor, factor: Tensor) -> None:
    """A product that broadcasts a tensor runs at half the memory's speed."""
    import torch

    if buffer.dtype == factor.dtype and buffer.device == factor.device:
        torch._foreach_mul_([buffer], factor.reshape(()))
    else:
        buffer *= factor


@patch.after("megatron.core.transformer.transformer_layer:_TransformerLayer.__init__", proof=False)
def add_the_residual_gradient_in_the_norm(layer: Any, settings: Settings) -> None:
    """Through the seam that Megatron has for Transformer Engine's norms. Subclasses may route residuals otherwise."""
    from torch import nn

    from yunmo_megatron.fused.norm import BranchRMSNorm

    plain = type(layer).__name__ in ("TransformerLayer", "MoETransformerLayer", "MLPLayer")
    if plain and layer.config.recompute_granularity != "selective" and not layer.config.fp32_residual_connection:
        for name in ("input_layernorm", "pre_mlp_layernorm"):
            if type(getattr(layer, name)) is nn.RMSNorm and not getattr(layer, f"_{name}_returns_residual"):
                setattr(layer, name, BranchRMSNorm.sharing(getattr(layer, name)))
                setattr(layer, f"_{name}_returns_residual", True)


@patch.wrap(f"{MLP}.forward", proof=False)
def activate_inside_the_products(
    original: Callable[..., Any],
    settings: Settings,
    self: Any,
    hidden_states: Tensor,
    per_token_scale: Tensor | None = None,
    **kwargs: Any,
) -> Any:
    from megatron.core.utils import ensure_params_ready

    from yunmo_patches.mcore.feed_forward.swiglu import obstacle_to_products

    if per_token_scale is not None or hidden_states.numel() == 0:  # a routed expert
        return original(self, hidden_states, per_token_scale, **kwargs)
    reason = obstacle_to_products(self, hidden_states, settings)
    settings.note(f"SwiGLU by itself ({reason})" if reason else "SwiGLU inside the products")
    if reason:
        return original(self, hidden_states, per_token_scale, **kwargs)
    from yunmo_megatron.hopper.swiglu import swiglu_block

    weights = self.linear_fc1.weight, self.linear_fc2.weight
    ensure_params_ready(weights)
    return swiglu_block(hidden_states, *weights), None


@patch.wrap(f"{_MOE}.experts:SequentialMLP.forward")
def run_experts_together(
    original: Callable[..., Any],
    settings: Settings,
    self: Any,
    permuted_local_hidden_states: Tensor,
    tokens_per_expert: Tensor,
    permuted_probs: Tensor,
) -> Any:
    from yunmo_patches.mcore.feed_forward.experts import obstacle, run_grouped

    reason = obstacle(self, settings)
    settings.note(f"experts one by one ({reason})" if reason else "grouped experts")
    if reason or len(permuted_probs) == 0:
        return original(self, permuted_local_hidden_states, tokens_per_expert, permuted_probs)
    return run_grouped(self, permuted_local_hidden_states, tokens_per_expert, permuted_probs), None


# Stock sums each token's experts with 16-bit atomics, in whatever order they come.
@patch.rewrite(
    f"{_MOE}.moe_utils:permute", "tokens.index_select(0, sorted_indices)", becomes="take(tokens, sorted_indices)"
)
def take(settings: Settings, tokens: Tensor, index: Tensor) -> Tensor:
    from yunmo_megatron.fused.rows import take_rows

    return take_rows(tokens, index)


@patch.rewrite(
    f"{_MOE}.moe_utils:unpermute",
    "output_tokens.scatter_add_(0, sorted_indices.unsqueeze(1).expand(-1, hidden), permuted_tokens)",
    becomes="output_tokens = combine(permuted_tokens, sorted_indices, len(output_tokens))",
)
def combine(settings: Settings, outputs: Tensor, index: Tensor, tokens: int) -> Tensor:
    from yunmo_megatron.fused.rows import sum_rows

    return sum_rows(outputs, index, tokens)


@patch.wrap(f"{KDA}.forward")
def run_kda_without_copies(
    original: Callable[..., Any], settings: Settings, self: Any, hidden_states: Tensor, *args: Any, **kwargs: Any
) -> Any:
    from yunmo_patches.mcore.kda import obstacle, run_mixer

    adds_to_buffers = self.config.gradient_accumulation_fusion and not settings.state.get("fsdp")
    if obstacle(self) or self.pg_collection.cp.size() > 1 or not adds_to_buffers:
        return original(self, hidden_states, *args, **kwargs)
    return run_mixer(self, hidden_states, args, kwargs, lambda layer, x, documents: layer(x, documents))


patch.rewrite(
    "megatron.core.optimizer:_get_megatron_optimizer_based_on_param_groups",
    "adam_cls = torch.optim.AdamW if config.decoupled_weight_decay else torch.optim.Adam",
    after="kwargs['fused'] = True",
)


@patch.replace("megatron.core.utils:local_multi_tensor_l2_norm")
def norm_without_waiting(
    settings: Settings,
    chunk_size: int,
    noop_flag: Tensor,
    tensor_lists: list[list[Tensor]],
    per_tensor: bool,
    *args: Any,
) -> tuple[Tensor, None]:
    """Stock brings each tensor's norm to the host by itself."""
    import torch

    norms = torch._foreach_norm([tensor for tensors in tensor_lists for tensor in tensors], dtype=torch.float32)
    return torch.stack(norms).norm().view(1), None


@patch.wrap("megatron.core.utils:local_multi_tensor_scale")
def scale_in_place(
    original: Callable[..., None],
    settings: Settings,
    chunk_size: int,
    noop_flag: Tensor,
    tensor_lists: list[list[Tensor]],
    scale: float,
) -> None:
    import torch

    if tensor_lists[0] is not tensor_lists[1]:
        original(chunk_size, noop_flag, tensor_lists, scale)
    elif tensor_lists[0]:
        torch._foreach_mul_(tensor_lists[0], scale)
