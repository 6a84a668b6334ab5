"""The description of a run: what patches are checked against, and what memory is estimated from."""

from argparse import Namespace
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from yunmo_megatron.config.engine import TrainingEngineConfig
from yunmo_megatron.model.geometry import Geometry
from yunmo_megatron.model.mesh import Mesh

Device = Literal["cpu", "cuda"]
Options = Mapping[str, Any]
"""One patch's options, by name."""
Feature = Literal["context-parallelism", "packed-documents", "variable-lengths", "optimizer", "script-checks", "fp8"]
"""Something that a patch adds to a run, and that other code may ask for without knowing the patch."""


@dataclass(frozen=True)
class Backend:
    """Whose layers a run uses: Megatron's local layers with our kernels ("ours"), or Transformer Engine's."""

    name: Literal["local", "transformer_engine"]
    """The value of Megatron's `--transformer-impl`."""
    reason: str

    @property
    def uses_te(self) -> bool:
        return self.name == "transformer_engine"

    def __str__(self) -> str:
        return "Transformer Engine's" if self.uses_te else "ours"


@dataclass(frozen=True)
class Precision:
    dtype: Literal["fp32", "bf16", "fp16"]
    """Of the weights and activations."""
    quantization: Literal["fp8", "fp4"] | None = None
    """Of the operands of Transformer Engine's matrix products. On our layers, FP8 is one of `Run.features`."""

    @property
    def element_bytes(self) -> int:
        return 4 if self.dtype == "fp32" else 2


@dataclass(frozen=True, kw_only=True)
class Run:
    """Everything that is decided before a model is built. It holds no tensor, and needs neither torch nor Megatron."""

    backend: Backend
    geometry: Geometry
    mesh: Mesh
    precision: Precision
    device: Device
    engine: TrainingEngineConfig
    patches: Mapping[str, Options]
    """The patches that are on, with their options."""
    features: frozenset[Feature]
    """What those patches provide."""
    flags: Mapping[str, Any]
    """The Megatron flags that the user set, without the leading dashes: True for a switch, else the value."""
    own_script: bool = False
    """Whether the user's script reads the data and builds the model, and not `yunmo train`."""

    @property
    def args(self) -> Namespace:
        """Every Megatron flag, defaults included, as Megatron's parser gives them. For parallel sizes, use `mesh`."""
        return self.geometry.args

    @property
    def packing_flag(self) -> str | None:
        """The flag, if any, that keeps a sample's documents apart. `train` packs them under either."""
        if self.args.dataloader_inter_document_masking:
            return "--dataloader-inter-document-masking"
        return "--reset-attention-mask" if self.args.reset_attention_mask and not self.own_script else None

    @property
    def weight_sharding_flags(self) -> list[str]:
        """The flags in force under which a rank holds only a part of a layer's weight between its uses."""
        flags = [flag for flag in ("use-megatron-fsdp", "use-torch-fsdp2") if self.flags.get(flag)]
        shards = self.args.tensor_parallel_num_weight_shards or 0
        return flags + ["tensor-parallel-num-weight-shards"] * (shards > self.args.tensor_model_parallel_size)
