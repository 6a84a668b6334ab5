"""The MuonClip optimizer.

For a matrix W with gradient G:  M = mu M + G;  O = 0.2 sqrt(max(n, m)) NS(M);  W = W - lr (O + wd W).
The factor gives O the typical size of an AdamW update, so one learning rate serves both.
"""

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Protocol

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim.adamw import adamw

from yunmo_megatron.optim.coefficients import schedule
from yunmo_megatron.optim.layout import Part, weight_parts
from yunmo_megatron.optim.operations import scale_and_add
from yunmo_megatron.optim.plan import BUCKET_ELEMENTS, Matrix, plan_matrices
from yunmo_megatron.optim.qk_clip import clip_factors
from yunmo_megatron.optim.sharded import ShardedNewtonSchulz

_plan = functools.lru_cache(maxsize=16)(plan_matrices)


class Layout(NamedTuple):
    parts: list[Part]
    group: dist.ProcessGroup | None = None
    """The ranks that hold the rest of these matrices, or copies of them."""


class HeadClipper(Protocol):
    def clip(self, tau: float) -> None:
        """Rescale the heads whose logits passed `tau` since the last call."""


class MuonClip(torch.optim.Optimizer):
    """Muon on matrices, AdamW on the rest, and QK-Clip after the update.

    A parameter group may override any argument, and may set:

    - `apply_muon`: False gives AdamW, which embeddings and output layers should have. By default 2-D parameters
      take Muon; True also takes a 3-D parameter as a stack of matrices. Vectors always take AdamW.
    - `is_qk`: its weights are scaled by `sqrt(tau / max_logits)` when `step` is given a larger logit than tau.

    `muonclip_for_model` builds the groups for a Hugging Face model, and clips each head by itself.
    """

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
        self.layouts: dict[Tensor, Layout] = {}
        """For weights that are fused or sharded. Any other is one matrix, whole on this rank."""
        self.clipper: HeadClipper | None = None
        self.bucket_elements = BUCKET_ELEMENTS

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {key: vars(self)[key] for key in ("layouts", "clipper", "bucket_elements")}

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        group = self.defaults | param_group
        schedule(group["newton_schulz_coefficients"], group["newton_schulz_steps"])
        for name, value, fine, rule in (
            *((name, group[name], group[name] >= 0, "at least 0") for name in ("lr", "weight_decay", "adamw_eps")),
            *((name, group[name], group[name] > 0, "positive") for name in ("qk_clip_tau", "rms_scale_factor")),
            ("momentum", group["momentum"], 0 <= group["momentum"] < 1, "in [0, 1)"),
            *(("adamw_betas", beta, 0 <= beta < 1, "in [0, 1)") for beta in group["adamw_betas"]),
        ):
            if not fine:
                raise ValueError(f"{name} must be {rule}, got {value!r}")
        super().add_param_group(param_group)

    @torch.no_grad()
    def step(  # type: ignore[override]
        self, closure: Callable[[], float] | None = None, max_logits: float | Tensor | None = None
    ) -> float | None:
        """`max_logits` is the largest attention logit of the step, for the groups marked `is_qk`."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        batches: dict[tuple[Any, ...], list[tuple[Tensor, Part, dict[str, Any]]]] = {}
        for group in self.param_groups:
            live = [param for param in group["params"] if param.grad is not None]
            if any(param.grad.is_sparse or param.is_complex() for param in live):
                raise RuntimeError("MuonClip takes neither sparse gradients nor complex parameters")
            self._adamw([param for param in live if not _takes_muon(param, group)], group)
            for param in (param for param in live if _takes_muon(param, group)):
                momentum = self.momentum_of(param)
                torch.add(param.grad, momentum, alpha=group["momentum"], out=momentum)
                layout = self.layout_of(param)
                iteration = group["newton_schulz_coefficients"], group["newton_schulz_steps"]
                batch = batches.setdefault((layout.group, param.device, param.dtype, *iteration), [])
                batch += [(param, part, group) for part in layout.parts]
        for (process_group, *_, coefficients, steps), batch in batches.items():
            self._muon(batch, process_group, coefficients, steps)
        self._clip(max_logits)
        return loss

    def layout_of(self, param: Tensor) -> Layout:
        if param not in self.layouts:
            rows, columns = param.shape[-2:]
            stacked = param.numel() // (rows * columns)
            return Layout(weight_parts((stacked * rows, columns), sections=[rows] * stacked))
        return self.layouts[param]

    def momentum_of(self, param: Tensor) -> Tensor:
        if "momentum_buffer" not in self.state[param]:
            self.state[param]["momentum_buffer"] = torch.zeros_like(param)
        return self.state[param]["momentum_buffer"]

    def _muon(
        self,
        batch: list[tuple[Tensor, Part, dict[str, Any]]],
        process_group: dist.ProcessGroup | None,
        coefficients: str,
        steps: int,
    ) -> None:
        def read(index: int) -> Tensor:
            param, part, group = batch[index]
            momentum = part.of(self.momentum_of(param))
            if not group["nesterov"]:
                return momentum
            assert param.grad is not None
            return part.of(param.grad).add(momentum, alpha=group["momentum"])

        def write(index: int, update: Tensor) -> None:
            param, part, group = batch[index]
            size = group["rms_scale_factor"] * math.sqrt(part.matrix.wide_shape[1])
            lr, piece = float(group["lr"]), part.of(param)
            scale_and_add(piece, update.unflatten(0, piece.shape[:2]), -lr * size, 1 - lr * group["weight_decay"])

        matrices: tuple[Matrix, ...] = tuple(part.matrix for _, part, _ in batch)
        ShardedNewtonSchulz(
            matrices=matrices,
            plan=_plan(matrices, process_group.size() if process_group else 1, steps, self.bucket_elements),
            group=process_group,
            quintics=schedule(coefficients, steps),
            bucket_elements=self.bucket_elements,
            like=batch[0][0],
            read=read,
            write=write,
        ).run()
        torch.autograd.graph.increment_version([param for param, _, _ in batch])  # a kernel wrote them

    def _adamw(self, params: list[Any], group: dict[str, Any]) -> None:
        for param in params:
            if "step" not in self.state[param]:
                moments = {name: torch.zeros_like(param) for name in ("exp_avg", "exp_avg_sq")}
                self.state[param].update(moments, step=torch.zeros(()))
            self.state[param]["step"] = self.state[param]["step"].to(param.device)
        if params:
            means, squares, steps = ([self.state[p][key] for p in params] for key in ("exp_avg", "exp_avg_sq", "step"))
            adamw(
                params,
                [param.grad for param in params],
                means,
                squares,
                [],
                steps,
                fused=all(param.is_cuda for param in params) or None,
                amsgrad=False,
                beta1=group["adamw_betas"][0],
                beta2=group["adamw_betas"][1],
                lr=group["lr"],
                weight_decay=group["weight_decay"],
                eps=group["adamw_eps"],
                maximize=False,
            )

    def _clip(self, max_logits: float | Tensor | None) -> None:
        if max_logits is None:
            first = self.param_groups[0]
            if self.clipper is not None:
                self.clipper.clip(first["qk_clip_tau"] if first["qk_clip_enabled"] else math.inf)
            return
        if self.clipper is not None:
            self.clipper.clip(math.inf)  # the caller's figure replaces the tracked ones for this step
        largest = torch.as_tensor(max_logits, dtype=torch.float64).max()
        for group in self.param_groups:
            if group["is_qk"] and group["qk_clip_enabled"]:
                for param in group["params"]:
                    param.mul_(clip_factors(largest, group["qk_clip_tau"]).sqrt().to(param.device))


def _takes_muon(param: Tensor, group: dict[str, Any]) -> bool:
    if group["apply_muon"] is None:
        return param.dim() == 2 and param.numel() > 0
    return bool(group["apply_muon"]) and param.dim() in (2, 3) and param.numel() > 0
