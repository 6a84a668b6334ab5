"""Repair what the published wheel needs to train, and run without Transformer Engine and apex."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from yunmo_megatron import ConfigError, Option, Patch, Settings
from yunmo_patches import COMPLETE_CONFIG, DATA_PARALLEL, FLA, MEGATRON, MODEL, VALIDATE_ARGS

if TYPE_CHECKING:
    from torch import Tensor

patch = Patch(
    "compat",
    default=True,
    order=0,
    supports=MEGATRON | FLA | {"emerging-optimizers": "==0.3.*"},
    precedes=MODEL,
    model_keys=["kda_two_stage_gates"],
    options={"ordered_buckets": Option(True, "Overlapped reductions start in one order on every rank")},
)

# Modules that FLA and emerging-optimizers have since moved.
_KDA_MODULES = ["megatron.core.ssm.gated_delta_net.common", "megatron.core.ssm.gated_delta_net.kda"]
patch.alias("fla.modules.convolution", "fla.modules.causal_conv1d", importers=_KDA_MODULES)
patch.alias("fla.modules.l2norm", "fla.modules.norm.l2norm", importers=_KDA_MODULES)
patch.alias("fla.modules.fused_norm_gate", "fla.modules.norm.fused_norm_gate", importers=_KDA_MODULES)
patch.alias(
    "emerging_optimizers.legacy_soap",
    "emerging_optimizers.soap",
    importers=["megatron.core.optimizer.emerging_optimizers", "megatron.core.optimizer"],
)


@patch.wrap("megatron.core.datasets.utils:compile_helpers")
def use_the_built_dataset_helper(original: Callable[[], None], settings: Settings) -> None:
    """The wheel ships the helper compiled, and no Makefile."""
    from importlib.util import find_spec

    if find_spec("megatron.core.datasets.helpers_cpp") is None:
        original()


@patch.wrap("megatron.training.initialize:_warmup_jit_function")
def warm_up_on_spare_random_numbers(
    original: Callable[..., None], settings: Settings, *args: Any, **kwargs: Any
) -> None:
    """Stock draws them from the stream that initializes some weights next, as many as its micro-batch holds."""
    import torch

    with torch.random.fork_rng(devices=[torch.cuda.current_device()]):
        original(*args, **kwargs)


@patch.before(VALIDATE_ARGS, "args")
def switch_off_what_is_not_installed(arguments: dict[str, Any], settings: Settings) -> None:
    from yunmo_patches.mcore.platform.libraries import fit_arguments

    fit_arguments(arguments["args"], settings)


@patch.before(COMPLETE_CONFIG, "self")
def complete_the_config(arguments: dict[str, Any], settings: Settings) -> None:
    from megatron.core.extensions.transformer_engine import HAVE_TE

    config = arguments["self"]
    if config.transformer_impl == "transformer_engine" and not HAVE_TE:
        config.transformer_impl = "local"
    if settings.model.kda_two_stage_gates:
        config.kda_two_stage_gates = True  # each layer's config is a copy of this one's attributes


@patch.wrap("megatron.training.models.hybrid:resolve_hybrid_stack_spec")
def build_hybrids_from_local_layers(original: Callable[..., Any], settings: Settings, model_config: Any) -> Any:
    from yunmo_patches.mcore.hybrid_spec import local_hybrid_spec

    if model_config.hybrid_stack_spec is None and model_config.transformer.transformer_impl == "local":
        return local_hybrid_spec(model_config)
    return original(model_config)


# Torch's norms work under sequence parallelism once their gradients are summed over the ranks.
_TORCH_NORM = "megatron.core.ops.norm.torch_norm:WrappedTorchNorm.__new__"
patch.rewrite(
    _TORCH_NORM,
    "assert not config.sequence_parallel, f'sequence parallel not supported by torch LayerNorm'",
    becomes="pass",
)
patch.rewrite(
    _TORCH_NORM,
    "return instance",
    before="for weight in instance.parameters(): weight.sequence_parallel = config.sequence_parallel",
)


# Without Transformer Engine its classes are mock objects or None, which `isinstance` rejects.
_MLA = "megatron.core.transformer.multi_latent_attention"


@patch.assign(f"{_MLA}:QuantizedTensor")
def a_class_without_instances(value: Any, settings: Settings) -> type:
    return value if isinstance(value, type) else type("QuantizedTensor", (), {})


@patch.wrap("megatron.core.tensor_parallel.inference_layers:is_inference_column_parallel_linear")
def no_inference_layers_without_te(original: Callable[..., bool], settings: Settings, module: Any) -> bool:
    from megatron.core.tensor_parallel.inference_layers import HAVE_TE

    return HAVE_TE and original(module)


@patch.wrap("megatron.core.transformer.dot_product_attention:DotProductAttention.__init__")
def accept_the_widths_of_mla(
    original: Callable[..., None], settings: Settings, self: Any, *args: Any, **kwargs: Any
) -> None:
    kwargs.pop("k_channels", None)
    value_width = kwargs.pop("v_channels", None)
    original(self, *args, **kwargs)
    if value_width is not None:
        self.hidden_size_per_partition = value_width * self.num_attention_heads_per_partition


@patch.rewrite(
    f"{_MLA}:MLASelfAttention.get_query_key_value_tensors",
    "kv_compressed = apply_module(self.kv_layernorm)(kv_compressed)",
    after="k_pos_emb = sum_the_shared_key_gradient(self, k_pos_emb)",
)
def sum_the_shared_key_gradient(settings: Settings, mla: Any, shared_key: Tensor) -> Tensor:
    """All heads use this key, but each tensor-parallel rank sees the gradient from its own heads only."""
    from megatron.core.tensor_parallel import copy_to_tensor_model_parallel_region

    config = mla.config
    projection = getattr(mla, "linear_kv_down_proj", None)
    replicated = projection is None or len(projection.weight) == config.kv_lora_rank + config.qk_pos_emb_head_dim
    if replicated and config.sequence_parallel:  # it was gathered, and the gather's backward pass sums
        return shared_key
    return copy_to_tensor_model_parallel_region(shared_key, group=mla.tp_group)


@patch.after(f"{_MLA}:MLASelfAttention.__init__")
def count_the_query_latent_norm_once(mla: Any, settings: Settings) -> None:
    """Megatron sums the gradient of anything called `q_layernorm` over the ranks. MLA's is whole on each."""
    if hasattr(mla, "q_layernorm") and not mla.config.sequence_parallel:
        for weight in mla.q_layernorm.parameters():
            weight.average_gradients_across_tp_domain = True


_LANGUAGE_MODULE = "megatron.core.models.common.language_module.language_module:LanguageModule"


@patch.wrap(f"{_LANGUAGE_MODULE}.compute_language_model_loss")
def keep_padding_out_of_the_softmax(
    original: Callable[..., Any],
    settings: Settings,
    self: Any,
    labels: Tensor,
    logits: Tensor,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """The vocabulary is padded to a multiple of 128 x TP, so the loss would depend on the layout."""
    from yunmo_patches.mcore.loss import mask_padded_logits

    return original(self, labels, mask_padded_logits(self, logits), *args, **kwargs)


# With tied embeddings, the pipeline stage of multi-token prediction has the table too. Stock gives its output layer
# an unused weight besides, which no checkpoint can hold.
for _model in ("gpt.gpt_model:GPTModel", "hybrid.hybrid_model:HybridModel"):
    patch.rewrite(
        f"megatron.core.models.{_model}.__init__",
        "self.pre_process and self.share_embeddings_and_output_weights",
        becomes="(self.pre_process or self.mtp_process) and self.share_embeddings_and_output_weights",
    )


@patch.wrap(f"{_LANGUAGE_MODULE}.setup_embeddings_and_output_layer")
def keep_both_gradients_of_a_tied_table(original: Callable[..., None], settings: Settings, self: Any) -> None:
    """Once the output layer has added its gradient to the buffer, the lookup's is dropped unless this is set."""
    original(self)
    if self.share_embeddings_and_output_weights and getattr(self, "mtp_process", False):
        self.shared_embedding_or_output_weight().zero_out_wgrad = True


# A non-reentrant checkpoint hands back a copy of the weight, without the attributes that the fused path sets.
_LINEAR = "megatron.core.tensor_parallel.layers:LinearWithGradAccumulationAndAsyncCommunication"
patch.rewrite(f"{_LINEAR}.forward", "ctx.save_for_backward(input, weight)", after="ctx.parameter = weight", proof=False)
patch.rewrite(f"{_LINEAR}.backward", "input, weight = ctx.saved_tensors", after="weight = ctx.parameter", proof=False)

_BUCKETS = "megatron.core.distributed.param_and_grad_buffer:_ParamAndGradBucketGroup"


@patch.after(f"{DATA_PARALLEL}.__init__", proof=False)
def line_the_buckets_up(wrapper: Any, settings: Settings) -> None:
    from yunmo_patches.mcore.bucket_order import BucketQueue

    if wrapper.ddp_config.overlap_grad_reduce and settings.options["ordered_buckets"]:
        wrapper.yunmo_queue = BucketQueue(wrapper)


@patch.wrap(f"{DATA_PARALLEL}.finish_grad_sync", proof=False)
def leave_no_full_bucket_waiting(
    original: Callable[..., None], settings: Settings, self: Any, force_all_reduce: bool = False
) -> None:
    if queue := getattr(self, "yunmo_queue", None):
        queue.start_the_rest(force_all_reduce)
    original(self, force_all_reduce)


@patch.before(f"{_BUCKETS}.reset", "self", proof=False)
def line_them_up_again(arguments: dict[str, Any], settings: Settings) -> None:
    if queue := getattr(arguments["self"], "yunmo_queue", None):
        queue.begin_step()


@patch.rewrite(
    f"{_BUCKETS}.register_grad_ready",
    "self.start_grad_sync(force_all_reduce=force_all_reduce)",
    becomes="reduce_in_turn(self, force_all_reduce)",
    proof=False,
)
def reduce_in_turn(settings: Settings, group: Any, force_all_reduce: bool) -> None:
    if queue := getattr(group, "yunmo_queue", None):
        queue.start_in_turn(group, force_all_reduce)
    else:
        group.start_grad_sync(force_all_reduce=force_all_reduce)


# Resuming the distributed optimizer on torch's Adam: it has no state before its first step, and it
# increments each parameter's `step` in place, so parameters must not share one.
_DISTRIBUTED = "megatron.core.optimizer.distrib_optimizer:DistributedOptimizer"
patch.rewrite(
    f"{_DISTRIBUTED}.state_dict",
    "list(set([s['step'].item() for s in inner_state_dict['state'].values()]))",
    becomes="list({s['step'].item() for s in inner_state_dict['state'].values()}) or [0.0]",
)
patch.rewrite(f"{_DISTRIBUTED}.load_state_dict", "s['step'] = step", becomes="s['step'] = step.clone()")


@patch.rewrite(
    "megatron.core.optimizer.layer_wise_optimizer:LayerWiseDistributedOptimizer.__init__",
    "self.tp_group = getattr(self.pg_collection, 'tp', None)",
    before="wrap_fp32_optimizers(optimizers, config, init_state_fn_list)",
)
def wrap_fp32_optimizers(settings: Settings, optimizers: list[Any], config: Any, init_state_fns: Any) -> None:
    """Stock wraps them only in bf16. The same wrapper takes fp32 weights, and gives the state the same form."""
    from megatron.core.optimizer import Float16OptimizerWithFloat16Params

    if config.fp16:
        raise ConfigError("The layer-wise optimizer does not support --fp16. Use --bf16.")
    if not config.bf16:
        optimizers[:] = [
            Float16OptimizerWithFloat16Params(inner, config, None, init_state_fns[i] if init_state_fns else None)
            for i, inner in enumerate(optimizers)
        ]
