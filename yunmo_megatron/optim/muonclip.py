"""The MuonClip optimizer (Kimi K2, arXiv:2507.20534).

For an n x m weight W with gradient G, where NS is the Newton-Schulz orthogonalization:

    M = momentum * M + G
    W = W - lr * (0.2 * sqrt(max(n, m)) * NS(M) + weight_decay * W)

The factor on NS(M) gives it the typical RMS of an AdamW update, so one learning rate serves both optimizers.
"""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from yunmo_megatron.optim.adamw import adamw_step
from yunmo_megatron.optim.coefficients import schedule
from yunmo_megatron.optim.compensated import in_fp32, needs_compensation
from yunmo_megatron.optim.dtensors import local, local_gradient, sharded_pieces
from yunmo_megatron.optim.layout import Part
from yunmo_megatron.optim.matrices import Matrices, Piece, pieces
from yunmo_megatron.optim.operations import scale_and_add
from yunmo_megatron.optim.plan import BUCKET_ELEMENTS, Matrix, plan_matrices
from yunmo_megatron.optim.qk_clip import clip_factors
from yunmo_megatron.optim.sharded import ShardedNewtonSchulz
from yunmo_megatron.optim.whole import Tensors, WholeMatrices

_cached_plan = functools.lru_cache(maxsize=16)(plan_matrices)


class WeightLayout(NamedTuple):
    """The logical matrices in one stored weight, and the ranks over which they are sharded."""

    parts: Sequence[Part | Piece]
    """From `weight_parts` or `pieces`."""
    group: dist.ProcessGroup | None = None
    """The ranks that hold the other shards of these matrices, or replicas of them. None means this rank alone."""


Layout = WeightLayout
"""An alias, for programs that import this name."""


class _Layouts(dict[Tensor, WeightLayout]):
    """Finds a layout when first needed, since a trainer may shard the weights after building the optimizer."""

    def __init__(self, find: Callable[[Tensor], WeightLayout]) -> None:
        self.find = find

    def __missing__(self, param: Tensor) -> WeightLayout:
        return self.setdefault(param, self.find(param))


class HeadClipper(Protocol):
    """Tracks the largest logit of each attention head in a model, and applies QK-Clip to its weights."""

    def clip(self, tau: float) -> None:
        """Rescale the heads whose largest logit since the last call exceeds `tau`, and reset the tracking."""


class MuonClip(torch.optim.Optimizer):
    """Muon for matrices, AdamW for other parameters, and QK-Clip after each update (arXiv:2507.20534).

    A parameter group may override any argument, and may also set:

    - `apply_muon`: False selects AdamW, as embeddings and output layers need. By default 2-D parameters use Muon.
      True also treats a 3-D parameter as a stack of matrices. Vectors always use AdamW.
    - `is_qk`: True scales the group's weights by `sqrt(tau / max_logits)` when `step` gets a logit above tau.

    Parameters may be `DTensor`s, as under FSDP2. 16-bit parameters are updated by a compensated sum.
    For a whole model, `muonclip_for_model` builds the groups, splits fused weights and clips each head separately.

    Args:
        params: Parameters, or parameter groups.
        lr: The learning rate, for both Muon and AdamW.
        momentum: Muon's momentum coefficient.
        weight_decay: Decoupled weight decay, for both Muon and AdamW.
        nesterov: Orthogonalize `G + momentum * M` instead of the momentum M.
        newton_schulz_steps: The number of steps of the orthogonalization.
        qk_clip_tau: The threshold tau: the largest attention logit that is not clipped.
        qk_clip_enabled: Whether to apply QK-Clip.
        rms_scale_factor: The intended RMS of a Muon update, before the learning rate.
        adamw_betas: AdamW's betas.
        adamw_eps: AdamW's epsilon.
        newton_schulz_coefficients: "keller" or "polar_express"; see `newton_schulz`.
        per_head: Orthogonalize each head by itself, in the weights whose heads `matrices_of` knows.
        replicas: The ranks that hold the same plain tensors and gradients, as under DDP. They then share the work.
    """

    _gradient_scale: Tensor | None = None
    """One fp32 number by which the next step multiplies all gradients. Muon's kernels do so as they read them."""

    def __init__(
        self,
        params: Iterable[Tensor] | Iterable[dict[str, Any]],
        lr: float = 2e-4,
        momentum: float = 0.95,
        weight_decay: float = 0.1,
        nesterov: bool = False,
        newton_schulz_steps: int = 5,
        qk_clip_tau: float = 100.0,
        qk_clip_enabled: bool = True,
        rms_scale_factor: float = 0.2,
        adamw_betas: tuple[float, float] = (0.9, 0.95),
        adamw_eps: float = 1e-8,
        *,
        newton_schulz_coefficients: str = "keller",
        per_head: bool = False,
        replicas: dist.ProcessGroup | None = None,
    ) -> None:
        defaults = {
            "lr": lr,
            "momentum": momentum,
            "weight_decay": weight_decay,
            "nesterov": nesterov,
            "newton_schulz_steps": newton_schulz_steps,
            "newton_schulz_coefficients": newton_schulz_coefficients,
            "qk_clip_tau": qk_clip_tau,
            "qk_clip_enabled": qk_clip_enabled,
            "rms_scale_factor": rms_scale_factor,
            "adamw_betas": adamw_betas,
            "adamw_eps": adamw_eps,
            "apply_muon": None,
            "is_qk": False,
        }
        super().__init__(params, defaults)
        self.per_head, self.replicas = per_head, replicas
        self.layouts: dict[Tensor, WeightLayout] = _Layouts(self._find_layout)
        """Each weight's layout. Set an entry for a plain tensor that is a shard of a larger weight."""
        self.clipper: HeadClipper | None = None
        self.bucket_elements = BUCKET_ELEMENTS

    def __getstate__(self) -> dict[str, Any]:
        kept = "layouts", "clipper", "bucket_elements", "per_head", "replicas"
        return super().__getstate__() | {key: vars(self)[key] for key in kept}

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Check the hyperparameters of `param_group`, a dict as for any PyTorch optimizer, and add it."""
        group = self.defaults | param_group
        schedule(group["newton_schulz_coefficients"], group["newton_schulz_steps"])
        for name, value, valid, rule in (
            *((name, group[name], group[name] >= 0, "at least 0") for name in ("lr", "weight_decay", "adamw_eps")),
            *((name, group[name], group[name] > 0, "positive") for name in ("qk_clip_tau", "rms_scale_factor")),
            ("momentum", group["momentum"], 0 <= group["momentum"] < 1, "in [0, 1)"),
            *(("adamw_betas", beta, 0 <= beta < 1, "in [0, 1)") for beta in group["adamw_betas"]),
        ):
            if not valid:
                raise ValueError(f"{name} must be {rule}, got {value!r}")
        super().add_param_group(param_group)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """As for any PyTorch optimizer, but AdamW's second moment of a 16-bit weight stays in fp32."""
        super().load_state_dict(state_dict)
        for group, saved_group in zip(self.param_groups, state_dict["param_groups"], strict=True):
            for param, key in zip(group["params"], saved_group["params"], strict=True):
                if needs_compensation(param) and "exp_avg_sq" in (saved := state_dict["state"].get(key, {})):
                    self.state[param]["exp_avg_sq"] = saved["exp_avg_sq"].to(param.device, torch.float32, copy=True)

    @torch.no_grad()
    def step(  # type: ignore[override]
        self, closure: Callable[[], float] | None = None, max_logits: float | Tensor | None = None
    ) -> float | None:
        """Update the parameters, then apply QK-Clip. Returns the loss from `closure`, if there is one.

        Args:
            closure: Evaluates the model and returns the loss, as for any PyTorch optimizer.
            max_logits: The step's largest attention logit, or a tensor whose maximum is that. It clips the groups
                marked `is_qk`. If None, `self.clipper`, if set, clips each head by the logits that it tracked.
        """
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        scale, self._gradient_scale = self._gradient_scale, None
        batches: dict[tuple[Any, ...], list[tuple[Tensor, Part | Piece, dict[str, Any]]]] = {}
        for group in self.param_groups:
            with_gradients = [param for param in group["params"] if param.grad is not None]
            if any(param.grad.is_sparse or param.is_complex() for param in with_gradients):
                raise RuntimeError("MuonClip supports neither sparse gradients nor complex parameters")
            for param in filter(needs_compensation, with_gradients):
                if "compensation" not in self.state[param]:
                    self.state[param]["compensation"] = torch.zeros_like(param)
            others = [param for param in with_gradients if not self.takes_muon(param, group)]
            _scale_gradients(others, scale)
            adamw_step(others, [self.state[param] for param in others], group)
            matrices = [param for param in with_gradients if self.takes_muon(param, group)]
            whole, rest = WholeMatrices(group, self.bucket_elements, scale), list[Tensor]()
            for param in matrices:
                momentum, layout = local(self.momentum_of(param)), self.layout_of(param)
                compensation = self.state[param].get("compensation")
                tensors = Tensors(
                    local(param), local_gradient(param), momentum, None if compensation is None else local(compensation)
                )
                if not ((layout.group is None or layout.group.size() == 1) and whole.add(tensors, layout.parts)):
                    rest.append(param)
            whole.finish()
            _scale_gradients(rest, scale)
            for param in rest:
                momentum, layout = local(self.momentum_of(param)), self.layout_of(param)
                torch.add(local_gradient(param), momentum, alpha=group["momentum"], out=momentum)
                iteration = group["newton_schulz_coefficients"], group["newton_schulz_steps"]
                batch = batches.setdefault((layout.group, param.device, param.dtype, *iteration), [])
                batch += [(param, part, group) for part in layout.parts]
            torch.autograd.graph.increment_version(matrices)  # autograd cannot see a kernel's writes
        for (process_group, *_, coefficients, steps), batch in batches.items():
            if batch:
                self._muon(batch, process_group, coefficients, steps)
        self._clip(max_logits)
        return loss

    def takes_muon(self, param: Tensor, group: dict[str, Any]) -> bool:
        """Whether `param`, of the parameter group `group`, is updated by Muon and not by AdamW."""
        return takes_muon(param, group)

    def layout_of(self, param: Tensor) -> WeightLayout:
        """The layout of `param`: its entry in `layouts`, or else what `matrices_of` and its sharding imply."""
        return (
            self.layouts[param] if param in self.layouts else self.layouts.setdefault(param, self._find_layout(param))
        )

    def matrices_of(self, param: Tensor) -> Matrices:
        """The logical matrices in `param`: here one whole matrix, or a stack of them if it is 3-D."""
        return Matrices()

    def clip_threshold(self) -> float:
        """The largest logit that `clipper` leaves alone: the first group's tau, or infinity if QK-Clip is off."""
        first = self.param_groups[0]
        return first["qk_clip_tau"] if first["qk_clip_enabled"] else math.inf

    def momentum_of(self, param: Tensor) -> Tensor:
        """Muon's momentum buffer for `param`, shaped like it. The first call creates it as zeros."""
        if "momentum_buffer" not in self.state[param]:
            self.state[param]["momentum_buffer"] = torch.zeros_like(param)
        return self.state[param]["momentum_buffer"]

    def _find_layout(self, param: Tensor) -> WeightLayout:
        if isinstance(param, DTensor):
            return WeightLayout(*sharded_pieces(param, self.matrices_of(param), self.per_head))
        return WeightLayout(pieces(self.matrices_of(param), param.shape, per_head=self.per_head), self.replicas)

    def _muon(
        self,
        batch: list[tuple[Tensor, Part | Piece, dict[str, Any]]],
        process_group: dist.ProcessGroup | None,
        coefficients: str,
        steps: int,
    ) -> None:
        def read(index: int) -> Tensor:
            param, part, group = batch[index]
            momentum = part.of(local(self.momentum_of(param)))
            if not group["nesterov"]:
                return momentum
            return part.of(local_gradient(param)).add(momentum, alpha=group["momentum"])

        def write(index: int, update: Tensor) -> None:
            param, part, group = batch[index]
            size = group["rms_scale_factor"] * math.sqrt(part.matrix.wide_shape[1])
            lr, piece = float(group["lr"]), part.of(local(param))
            change = update.unflatten(0, piece.shape[:2]), -lr * size, 1 - lr * group["weight_decay"]
            if needs_compensation(param):
                compensation = local(self.state[param]["compensation"])
                with in_fp32(piece, rest := part.of(compensation)) as exact:
                    scale_and_add(exact, *change)
                part.put(compensation, rest)
            else:
                scale_and_add(piece, *change)
            part.put(local(param), piece)

        matrices: tuple[Matrix, ...] = tuple(part.matrix for _, part, _ in batch)
        ShardedNewtonSchulz(
            matrices=matrices,
            plan=_cached_plan(matrices, process_group.size() if process_group else 1, steps, self.bucket_elements),
            group=process_group,
            quintics=schedule(coefficients, steps),
            bucket_elements=self.bucket_elements,
            like=local(batch[0][0]),
            read=read,
            write=write,
        ).run()

    def _clip(self, max_logits: float | Tensor | None) -> None:
        if max_logits is None:
            if self.clipper is not None:
                self.clipper.clip(self.clip_threshold())
            return
        if self.clipper is not None:
            self.clipper.clip(math.inf)  # only resets the tracking: `max_logits` decides this step's clipping
        largest = torch.as_tensor(max_logits, dtype=torch.float64).max()
        for group in self.param_groups:
            if group["is_qk"] and group["qk_clip_enabled"]:
                for param in group["params"]:
                    local(param).mul_(clip_factors(largest, group["qk_clip_tau"]).sqrt().to(param.device))


def _scale_gradients(params: Sequence[Tensor], scale: Tensor | None) -> None:
    if params and scale is not None:
        torch._foreach_mul_([local_gradient(param) for param in params], scale)


def takes_muon(param: Tensor, group: dict[str, Any]) -> bool:
    """Whether the key `apply_muon` of its `group`, and its shape, give `param` to Muon."""
    if group["apply_muon"] is None:
        return param.dim() == 2 and param.numel() > 0
    return bool(group["apply_muon"]) and param.dim() in (2, 3) and param.numel() > 0
