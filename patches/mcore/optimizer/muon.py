"""`MuonClip` as the inner optimizer for a Megatron model's matrices."""

from collections.abc import Iterator, Sequence
from typing import Any

from megatron.core.optimizer import OptimizerConfig
from megatron.core.optimizer.emerging_optimizers import EmergingOptimizerEntry, _is_muon_excluded
from megatron.core.optimizer.optimizer_config import ParamKey, ParamPredicate
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.tensor_parallel import VocabParallelEmbedding
from megatron.core.transformer.moe.router import Router
from megatron.core.transformer.moe.shared_experts import SharedExpertMLP
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from yunmo_megatron import ConfigError, Settings
from yunmo_megatron.model.layers import LAYER_KINDS, LayerKind
from yunmo_megatron.optim import MuonClip
from yunmo_megatron.optim.layout import weight_parts
from yunmo_megatron.optim.matrices import Matrices, Section, pieces
from yunmo_megatron.optim.muonclip import WeightLayout
from yunmo_patches.mcore.tp2d.weights import block_of

_MUON_OPTIONS = ("momentum", "nesterov", "newton_schulz_steps", "newton_schulz_coefficients", "rms_scale_factor")


class MegatronMuon(MuonClip):
    """MuonClip inside Megatron, which sets each group's learning rate and weight decay, and swaps in master weights."""

    def __init__(self, groups: list[dict[str, Any]], settings: Settings, layouts: dict[Any, WeightLayout]) -> None:
        options = settings.options
        self._options = {name: options[name] for name in _MUON_OPTIONS}
        super().__init__(groups, lr=options["lr"], weight_decay=options["weight_decay"], **self._options)
        self.bucket_elements, self._model_layouts = options["bucket_elements"], layouts
        self.register_step_pre_hook(lambda *_: settings.mark_fired("muon"))

    def scale_next_gradients(self, scale: Tensor | None) -> None:
        if scale is not None and self._gradient_scale is not None:
            raise ConfigError(
                "The gradients were clipped twice in one optimizer step, and the second norm missed the first clip. "
                "Add --no-patch muonclip.clip_gradients_in_step."
            )
        self._gradient_scale = scale

    def layout_of(self, param: Tensor) -> WeightLayout:
        if param not in self.layouts:
            self.layouts = {getattr(w, "main_param", w): layout for w, layout in self._model_layouts.items()}
        return self.layouts[param]

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """A checkpoint brings the state. The options stay those of this run."""
        super().load_state_dict(state_dict)
        for group in self.param_groups:
            group.update(self._options)


def optimizer_entry(settings: Settings) -> EmergingOptimizerEntry:
    def arguments(
        config: OptimizerConfig, model_chunks: Sequence[nn.Module], groups: ProcessGroupCollection
    ) -> dict[str, Any]:
        return {"settings": settings, "layouts": dict(_layouts(model_chunks, groups, settings.options["per_head"]))}

    def create_state(optimizer: MegatronMuon, config: OptimizerConfig | None = None) -> None:
        for group in optimizer.param_groups:
            for param in group["params"]:
                optimizer.momentum_of(param)

    excluded = ParamKey(predicate=ParamPredicate(name="muon_excluded", fn=_is_muon_excluded))
    return EmergingOptimizerEntry(
        optimizer_cls=MegatronMuon,
        init_state_fn=create_state,
        config_to_kwargs=arguments,
        default_param_overrides={excluded: {"optimizer": "adam"}},
    )


def mark_adamw_weights(model_chunks: Sequence[nn.Module]) -> None:
    """Give routers, embeddings and gates to AdamW. Megatron already does that for the output layer and for vectors."""
    for module in (module for chunk in model_chunks for module in chunk.modules()):
        if isinstance(module, Router | nn.Embedding | VocabParallelEmbedding | SharedExpertMLP):
            for weight in module.parameters(recurse=False):
                vars(weight)["use_muon"] = False


def _layouts(
    model_chunks: Sequence[nn.Module], groups: ProcessGroupCollection, per_head: bool
) -> Iterator[tuple[Tensor, WeightLayout]]:
    for parent in (module for chunk in model_chunks for module in chunk.modules()):
        for name, child in parent.named_children():
            for weight in child.parameters(recurse=False):
                if name in ("linear_fc1", "linear_fc2") and weight.dim() > 2:
                    raise ConfigError("Patch 'muonclip' needs a weight for each expert, not one grouped weight.")
                if _is_muon_excluded(weight):
                    continue
                group = groups.expt_tp if getattr(weight, "expert_tp", False) else groups.tp
                sections = _sections(parent, name, len(weight))
                heads = next(filter(None, (kind.muon_heads(parent, name) for kind in _kinds(parent))), None)
                heads = heads if per_head else None
                if block := block_of(weight):
                    yield weight, _in_pieces(weight, block.cells, sections, heads, group)
                    continue
                # `partition_dim` is set on replicated weights too; only the flag tells them apart.
                split = weight.partition_dim if getattr(weight, "tensor_model_parallel", False) else None  # type: ignore[attr-defined]
                if heads:
                    cells = [(0 if split is None else rank, 0) for rank in range(group.size())]
                    yield weight, _in_pieces(weight, cells, sections, heads, group)
                    continue
                parts = weight_parts(
                    weight.shape, split=split, rank=group.rank(), ranks=group.size(), sections=sections
                )
                yield weight, WeightLayout(parts, group)


def _in_pieces(
    weight: Tensor,
    cells: Sequence[tuple[int, int]],
    sections: Sequence[int] | None,
    heads: Sequence[int] | None,
    group: ProcessGroup,
) -> WeightLayout:
    """The layout of a weight that is cut into equal blocks.

    Args:
        cells: For each rank, the place of its block down the rows and across the columns.
        sections: They repeat down the rows of all blocks, laid end to end.
        heads: The rows of a head in each section, if each head is a matrix of its own.
    """
    rows, columns = weight.shape
    shards = [((range(i * rows, (i + 1) * rows),), (range(j * columns, (j + 1) * columns),)) for i, j in cells]
    sizes = sections or heads or []
    matrices = Matrices(*(Section("", *both) for both in zip(sizes, heads or [0] * len(sizes), strict=True)))
    shape = [side[0].stop for side in shards[-1]]
    return WeightLayout(pieces(matrices, shape, shards, group.rank(), per_head=bool(heads)), group)


def _kinds(module: nn.Module) -> list[LayerKind]:
    classes = {base.__name__ for base in type(module).__mro__}
    return [kind for kind in LAYER_KINDS.values() if classes.intersection(kind.classes)]


def _sections(parent: nn.Module, name: str, rows: int) -> Sequence[int] | None:
    """The heights of the logical matrices that repeat down the rows of the weight of `parent`'s child `name`."""
    sections = next(filter(None, (kind.muon_matrices(parent, name, rows) for kind in _kinds(parent))), None)
    if sections and name == "linear_fc1" and getattr(parent.config, "moe_mlp_glu_interleave_size", None):
        raise ConfigError("Patch 'muonclip' cannot tell gate from up in interleaved weights. Drop the interleaving.")
    return sections
