"""Repairs of Megatron's start-up: imports of modules that have moved, the dataset helper, and the warm-up."""

from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

from yunmo_megatron import Changes, Settings

changes = Changes()

_YARN = "megatron.core.models.common.embeddings.yarn_rotary_pos_embedding:YarnRotaryEmbedding.__init__"
_KDA_MODULES = [f"megatron.core.ssm.gated_delta_net.{name}" for name in ("common", "kda", "gdn")]
changes.alias("fla.modules.convolution", "fla.modules.causal_conv1d", importers=_KDA_MODULES)
changes.alias("fla.modules.l2norm", "fla.modules.norm.l2norm", importers=_KDA_MODULES)
changes.alias("fla.modules.fused_norm_gate", "fla.modules.norm.fused_norm_gate", importers=_KDA_MODULES)
changes.alias(
    "emerging_optimizers.legacy_soap",
    "emerging_optimizers.soap",
    importers=["megatron.core.optimizer.emerging_optimizers", "megatron.core.optimizer"],
)


@changes.wrap("megatron.core.datasets.utils:compile_helpers")
def use_prebuilt_dataset_helper(original: Callable[[], None], settings: Settings) -> None:
    """Stock runs `make`, but the wheel ships the helper compiled, and no Makefile."""
    if find_spec("megatron.core.datasets.helpers_cpp") is None:
        original()


# YaRN starts with a table of the model's original length, which need not divide among the context-parallel ranks.
# That of a packed sequence is not split. The first sequence that is not packed then gets a table of its own length.
changes.rewrite(
    _YARN,
    "self._set_cos_sin_cache(self.original_max_position_embeddings, offset=0, dtype=torch.get_default_dtype())",
    becomes="self._set_cos_sin_cache(self.original_max_position_embeddings, 0, torch.get_default_dtype(), "
    "packed_seq=self.cp_group is not None and self.cp_group.size() > 1)",
    name="keep_first_yarn_table_whole",
)


@changes.before(_YARN, "kv_channels", "rotary_percent", proof=False)
def partial_rotary_in_yarn(arguments: dict[str, Any], settings: Settings) -> None:
    if settings.model.yarn_partial_rotary:
        settings.mark_fired("partial_rotary_in_yarn")
        arguments["kv_channels"] = int(arguments["kv_channels"] * arguments["rotary_percent"])
        arguments["rotary_percent"] = 1.0


@changes.wrap("megatron.training.initialize:_warmup_jit_function")
def keep_random_state_in_warm_up(
    original: Callable[..., None], settings: Settings, *args: object, **kwargs: object
) -> None:
    """Stock's warm-up draws from the generator that then initializes KDA, so weights depend on the micro-batch size."""
    import torch

    with torch.random.fork_rng(devices=[torch.cuda.current_device()]):
        original(*args, **kwargs)
