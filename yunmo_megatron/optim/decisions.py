"""Deciding for each weight of a model whether it takes Muon or AdamW, and which logical matrices it holds."""

from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from yunmo_megatron.optim.families import rule_for
from yunmo_megatron.optim.matrices import Matrices

_WRAPPED = "_checkpoint_wrapped_module", "_orig_mod", "_fsdp_wrapped_module"
_HEADS = "lm_head", "head", "*_head", "*_heads", "score", "classifier", "qa_outputs", "embed_out"
_ROUTERS = "*Router", "*Gating", "*MoEGate", "*MoeGate"
_CONVOLUTIONS = nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d


class Decision(NamedTuple):
    """What MuonClip does with one weight."""

    name: str
    shape: tuple[int, ...]
    matrices: Matrices | None
    """None means AdamW."""
    why: str = ""
    """What kind of weight it is, if it takes AdamW; or why the table cannot place it."""
    placed: bool = True

    def summary(self, per_head: bool) -> str:
        """In words, such as "Muon: 8 x (gate 16x32, up 16x32)"."""
        remark = self.why if self.placed else f"NOT PLACED, {self.why}"
        if self.matrices is None:
            return f"AdamW: {remark}"
        outputs = self.matrices.outputs(self.shape)
        inputs, parts = self.shape[-1] * self.shape[-2] // outputs, []
        for section, rows in zip(self.matrices.sections, self.matrices.rows_of(outputs), strict=False):
            height = (per_head and section.head_size) or len(rows)
            parts.append(f"{section.name} {f'{len(rows) // height} heads of ' * (height < len(rows))}{height}x{inputs}")
        text = ", ".join(parts) or f"{outputs}x{inputs}"
        text = f"{self.shape[0]} x ({text})" if len(self.shape) == 3 else text
        return f"Muon: {text}{', transposed' * self.matrices.transposed}{f'; {remark}' * bool(remark)}"


def decide(model: nn.Module) -> dict[Tensor, Decision]:
    """A decision for each parameter, trainable or not, in the order of `model.parameters()`."""
    adamw = dict(_adamw_weights(model))
    decisions: dict[Tensor, Decision] = {}
    for path, module in model.named_modules():
        for attribute, param in module.named_parameters(recurse=False):
            name = plain_name(f"{path}.{attribute}")
            if param in decisions:
                continue
            if param in adamw and param.dim() > 1:
                decisions[param] = Decision(name, tuple(param.shape), None, adamw[param])
            else:
                decisions[param] = _from_the_table(model, path, attribute, Decision(name, tuple(param.shape), None))
    return decisions


def plain_name(name: str) -> str:
    """A weight's name without the parts that wrappers add, as for activation checkpointing or `torch.compile`."""
    return ".".join(part for part in name.split(".") if part and part not in _WRAPPED)


def _from_the_table(model: nn.Module, path: str, attribute: str, blank: Decision) -> Decision:
    module, shape = model.get_submodule(path), blank.shape
    linear = attribute == "weight" and isinstance(module, nn.Linear | Conv1D)
    if linear and len(shape) == 1:
        return blank._replace(why="it has been flattened, as by FSDP1", placed=False)
    if sum(size > 1 for size in shape) < 2:
        return blank._replace(why="vector")
    owner, name = _owner(model, path) if attribute == "weight" else (module, attribute)
    transposed = isinstance(module, Conv1D)
    try:
        if (rule := rule_for(owner, name)) is None:
            raise ValueError(f"the table has no rule for '{name}' in {type(owner).__name__}")
        matrices = rule.describe(owner, shape)
        if matrices is None:
            return blank._replace(why="by the table")
        if rule.classes == ("*",) and rule.built_in and attribute != "weight" and len(shape) == 2:
            raise ValueError("it belongs to no linear layer, so it may hold several matrices, such as all experts'")
        matrices.check(shape)
    except (ValueError, AttributeError) as error:  # another version of a module may lack an attribute
        whole = Matrices(transposed=transposed) if linear else None
        return blank._replace(matrices=whole, why=str(error), placed=False)
    return blank._replace(matrices=matrices)


def _owner(model: nn.Module, path: str) -> tuple[nn.Module, str]:
    """The module that has the layer at `path`, and its name for it. Wrappers and adapters' containers are skipped."""
    parent, _, name = path.rpartition(".")
    owner = model.get_submodule(parent)
    contained = isinstance(owner, nn.ModuleDict) and ("lora_" in parent or parent.endswith("modules_to_save"))
    inside = contained or name in (*_WRAPPED, "base_layer", "modules_to_save", "original_module")
    return _owner(model, parent) if inside and parent else (owner, name)


def _adamw_weights(model: nn.Module) -> Iterator[tuple[Tensor, str]]:
    """The weights that take AdamW whatever their shape, and what each is. A later entry names a weight better."""
    for module in model.modules():
        found: list[tuple[nn.Module | None, str]] = []
        for name, child in module.named_children():
            if name in ("gate", "router") and hasattr(module, "experts"):
                found.append((child, "router"))
            elif isinstance(child, nn.ParameterDict) and name.startswith("lora_embedding_"):
                found.append((child, "embedding"))
            elif type(module).__name__.endswith("Attention"):  # its "heads" are of another kind
                continue
            elif _matches(name, _HEADS) or (name == "output" and hasattr(module, "tok_embeddings")):
                found.append((child, "head"))
        if isinstance(module, PreTrainedModel):
            found.append((module.get_output_embeddings(), "head"))
            if module.base_model is not module:
                bodies = [own for own in module.modules() if isinstance(own, PreTrainedModel) and own is not module]
                inside = {param for body in (module.base_model, *bodies) for param in body.parameters()}
                yield from ((param, "head") for param in module.parameters() if param not in inside)
        if _matches(type(module).__name__, _ROUTERS) and not hasattr(module, "experts"):
            found.append((module, "router"))
        if isinstance(module, _CONVOLUTIONS):
            found.append((module, "convolution"))
        if isinstance(module, nn.Embedding | nn.EmbeddingBag):
            found.append((module, "embedding"))
        yield from ((param, kind) for own, kind in found if own is not None for param in own.parameters())


def _matches(name: str, patterns: Sequence[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)
