"""Linear layers and the embedding add their weight gradients straight to the fp32 buffer."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack
from typing import TYPE_CHECKING

from yunmo_megatron import Changes, Settings
from yunmo_megatron.registry.namespaces import set_until_undone

if TYPE_CHECKING:
    from torch import Tensor

changes = Changes()


@changes.setup
def fused_weight_gradients(settings: Settings) -> Iterator[None]:
    """Our module takes the place of apex's extension, whether or not that is installed."""
    from megatron.core.tensor_parallel import layers

    from yunmo_patches.mcore.platform import weight_gradient

    with ExitStack() as undo:
        set_until_undone(vars(layers), "fused_weight_gradient_mlp_cuda", weight_gradient, undo)
        set_until_undone(vars(layers), "_grad_accum_fusion_available", True, undo)
        yield


@changes.rewrite(
    "megatron.core.tensor_parallel.layers:EmbeddingWithGradAccumulationFusion.backward",
    "main_grad.add_(torch.ops.aten.embedding_dense_backward(grad_output, ids, weight.shape[0], -1, False))",
    becomes="add_embedding_gradient(main_grad, grad_output, ids)",
)
def add_embedding_gradient(settings: Settings, total: Tensor, gradient: Tensor, ids: Tensor) -> None:
    """For more tokens than its own kernel takes, stock builds a gradient as large as the whole table."""
    from yunmo_megatron.fused.rows import add_rows

    add_rows(total, gradient.flatten(0, -2), ids.flatten())
