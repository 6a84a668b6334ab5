"""Linear layers and a norm on the grid, with the interfaces and the checkpoint keys of Megatron's."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from megatron.core.dist_checkpointing.mapping import ShardedStateDict
from megatron.core.tensor_parallel import gather_from_sequence_parallel_region, get_cuda_rng_tracker
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.utils import ensure_metadata_has_dp_cp_group, make_sharded_object_for_checkpoint
from torch import Tensor, nn

from yunmo_megatron import ConfigError, tp2d
from yunmo_megatron.tp2d import Block, Grid
from yunmo_megatron.tp2d.blocks import Axis
from yunmo_patches.mcore.tp2d.weights import Offsets, block_in, set_block, stored_block


class GridModule(nn.Module):
    def __init__(self, config: TransformerConfig, grid: Grid) -> None:
        super().__init__()
        self.config, self.grid = config, grid

    def sharded_state_dict(
        self, prefix: str = "", sharded_offsets: Offsets = (), metadata: dict[str, Any] | None = None
    ) -> ShardedStateDict:
        data_rank = ensure_metadata_has_dp_cp_group(metadata)["dp_cp_group"].rank()
        return {
            key: stored_block(value, key, sharded_offsets, data_rank)
            if isinstance(value, Tensor)
            else make_sharded_object_for_checkpoint(value, key, sharded_offsets, (0, self.grid.group.rank(), data_rank))
            for key, value in self.state_dict(prefix=prefix, keep_vars=True).items()
        }

    def _parameter(self, block: Block, *whole_shape: int, value: float = 0.0) -> nn.Parameter:
        shares = (block.share(axis)[1] for axis in (block.rows, block.columns))
        sizes = list(zip(whole_shape, shares, strict=False))
        if any(size % count for size, count in sizes):
            raise ConfigError(f"A weight of shape {whole_shape} does not divide among {block.x} x {block.y} ranks.")
        device = "cpu" if self.config.use_cpu_initialization else torch.cuda.current_device()
        shape = [size // count for size, count in sizes]
        weight = nn.Parameter(torch.full(shape, value, dtype=self.config.params_dtype, device=device))
        set_block(weight, block)
        return weight


class GridNorm(GridModule):
    """RMSNorm or LayerNorm of the residual stream, `[S / x, b, h / y]`."""

    def __init__(self, config: TransformerConfig, hidden_size: int, eps: float, grid: Grid) -> None:
        super().__init__(config, grid)
        block, self.eps = block_in(grid, "y"), eps
        self.weight = self._parameter(block, hidden_size, value=float(not config.layernorm_zero_centered_gamma))
        self.bias = self._parameter(block, hidden_size) if config.normalization == "LayerNorm" else None

    def forward(self, x: Tensor) -> Tensor:
        weight = self.weight.float() + 1 if self.config.layernorm_zero_centered_gamma else self.weight
        if self.bias is None:
            return tp2d.rms_norm(x, weight, self.eps, self.grid.y_group).to(self.weight.dtype)
        return tp2d.layer_norm(x, weight, self.bias, self.eps, self.grid.y_group).to(self.weight.dtype)


class GridLinear(GridModule):
    """It takes the arguments of Megatron's column- and row-parallel layers. A bias is added after the sum."""

    axes: ClassVar[tuple[Axis | None, Axis]]
    """Those that split the weight's rows and its columns."""

    def __init__(
        self,
        input_size: int,
        output_size: int,
        *,
        grid: Grid,
        config: TransformerConfig,
        init_method: Callable[[Tensor], object],
        bias: bool,
        skip_bias_add: bool,
        stride: int = 1,
        **_: object,
    ) -> None:
        super().__init__(config, grid)
        if bias and self.axes[0] is None:
            raise ConfigError("Under 'tp-2d', KDA's projections take no bias. Drop the bias, or the patch.")
        block, self.skip_bias_add = block_in(grid, *self.axes), skip_bias_add
        self.weight = self._parameter(block, output_size, input_size)
        self.bias = self._parameter(block_in(grid, block.rows), output_size) if bias else None
        if config.perform_initialization and config.use_cpu_initialization:  # the same model under every layout
            init_method(whole := torch.empty(output_size, input_size))
            self.weight.data.copy_(block.of(whole, stride))
        elif config.perform_initialization:
            with get_cuda_rng_tracker().fork():
                init_method(self.weight)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        # A mixer hands on its input in the shape of whole tokens; see `as_whole_tokens`.
        out = self.multiply(x.reshape(-1, *x.shape[1:-1], self.weight.shape[1]))
        return (out, self.bias) if self.skip_bias_add or self.bias is None else (out + self.bias, None)

    def multiply(self, x: Tensor) -> Tensor:
        raise NotImplementedError


class _WithExtraState(nn.Module):
    """Megatron's parallel layers store an empty state, for the sake of Transformer Engine's."""

    def get_extra_state(self) -> None:
        return None

    def set_extra_state(self, state: object) -> None:
        pass

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        state_dict.setdefault(f"{prefix}_extra_state")
        super()._load_from_state_dict(state_dict, prefix, *args)


class InwardLinear(GridLinear, _WithExtraState):
    axes = "x", "y"

    def multiply(self, x: Tensor) -> Tensor:
        return tp2d.inward_linear(x, self.weight, self.grid)


class OutwardLinear(GridLinear, _WithExtraState):
    axes = "y", "x"

    def multiply(self, x: Tensor) -> Tensor:
        return tp2d.outward_linear(x, self.weight, self.grid)


class DownProjection(GridLinear):
    """Its output suits Megatron's own column-parallel layer over X, with sequence parallelism."""

    axes = None, "y"

    def multiply(self, x: Tensor) -> Tensor:
        return tp2d.down_projection(x, self.weight, self.grid)


class LatentProjection(DownProjection, _WithExtraState):
    """MLA's down-projections."""


class PerHeadProjection(DownProjection, _WithExtraState):
    """One number for each head, in the inner layout. An `InwardLinear` would gather the wide input a second time."""

    def multiply(self, x: Tensor) -> Tensor:
        group = self.grid.x_group
        gathered = gather_from_sequence_parallel_region(super().multiply(x), group=group)
        return gathered.chunk(group.size(), dim=-1)[group.rank()].contiguous()
