"""An estimate of the memory that the fullest rank needs, from the run's description alone.

It counts the tensors that are alive at two moments, the loss and the backward pass of the largest layer, and takes the
larger sum. Activations are counted in tensor elements for each token.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from yunmo_megatron.model.layers import Activations, layer_kind
from yunmo_megatron.planning.stage import GIB, Stage

_PROCESS_GIB = 2.5
"""Host memory of Python, torch, Megatron and the CUDA libraries."""


@dataclass(frozen=True)
class Footprint:
    state_gib: float
    """Weights, gradients, master weights and optimizer state."""
    activations_gib: float
    host_gib: float

    @property
    def device_gib(self) -> float:
        return self.state_gib + self.activations_gib


def estimate(stages: Sequence[Stage]) -> Footprint:
    """That of the stage which needs the most device memory."""
    footprints = []
    for stage in stages:
        device, host = _activation_bytes(stage)
        device, host = device + stage.execution.extra_device_bytes, host + stage.execution.extra_host_bytes
        footprints.append(Footprint(_state_bytes(stage) / GIB, device / GIB, _PROCESS_GIB + host / GIB))
    return max(footprints, key=lambda footprint: footprint.device_gib)


def _state_bytes(stage: Stage) -> float:
    mesh, element = stage.run.mesh, stage.run.precision.element_bytes
    master = 4 * (element == 2)
    moments = 4 if stage.run.args.optimizer in ("sgd", "lion") else 8
    dense = stage.embeddings * (master + moments) + stage.matrices * (master + stage.execution.matrix_state_bytes)
    experts = stage.experts * (master + stage.execution.matrix_state_bytes)
    if stage.shards_optimizer:
        dense, experts = dense / (mesh.data * mesh.context), experts / stage.expert_replicas
    return (stage.embeddings + stage.matrices + stage.experts + sum(stage.padding)) * (element + 4) + dense + experts


def _activation_bytes(stage: Stage) -> tuple[float, float]:
    """On the device at the peak, and on the host."""
    layers, execution, per_layer = stage.layers, stage.execution, stage.run.geometry.symbols_per_layer
    size = per_layer * execution.layers_per_checkpoint
    recomputed = max(0, len(layers) - per_layer * execution.kept_layers) if execution.recomputes else 0
    checkpoints = [layers[start : start + size] for start in range(0, recomputed, size)]
    others = [_layer(stage, symbol, stage.tokens) for symbol in layers[recomputed:]]
    inputs, kept = len(checkpoints) * stage.hidden, sum(layer.kept for layer in others)
    offloaded, inputs = (inputs, stage.hidden) if execution.offloads_inputs else (0.0, inputs)
    backward = [kept + layer.working for layer in others]
    backward += [_checkpoint_backward(stage, symbols) for symbols in checkpoints]
    unit = stage.tokens * stage.run.precision.element_bytes
    in_backward = (inputs + max(backward, default=0) + 2 * stage.hidden) * unit
    in_loss = (inputs + kept) * unit + _loss_bytes(stage)
    waiting = (stage.in_flight - 1) * (inputs + kept) * unit
    return waiting + max(in_backward, in_loss), stage.in_flight * offloaded * unit


def _layer(stage: Stage, symbol: str, tokens: float) -> Activations:
    """With its input and its norm's output. A layer that replays itself keeps only those."""
    kept, working, replayed = layer_kind(symbol).activations(
        stage.run.geometry, stage.run.mesh, stage.execution, tokens
    )
    if stage.execution.saves_fp8:
        wide, quantized = layer_kind(symbol).fp8_inputs(stage.run.geometry, stage.run.mesh, stage.execution)
        kept += quantized / stage.run.precision.element_bytes - wide
    if 0 < replayed < tokens:
        return Activations(2 * stage.hidden, (kept + working) * replayed / tokens + stage.hidden)
    return Activations(2 * stage.hidden + kept, working)


def _checkpoint_backward(stage: Stage, symbols: str) -> float:
    """What the layers of one checkpoint need in the backward pass, beyond the inputs held and two gradients."""
    segment = _shared_segment_tokens(stage, symbols)
    layers = [_layer(stage, symbol, segment or stage.tokens) for symbol in symbols]
    needed = sum(layer.kept for layer in layers) + max(layer.working for layer in layers)
    if segment:  # with offloading, the next checkpoint's input is on its way
        return needed * segment / stage.tokens + stage.execution.offloads_inputs * stage.hidden
    return needed - stage.hidden


def _shared_segment_tokens(stage: Stage, symbols: str) -> float:
    """Tokens in the segments by which a mixer and its MLP go together, or 0."""
    segment = stage.execution.mixer_segment_tokens.get(symbols[0], 0)
    return min(segment, stage.tokens) if stage.execution.mlp_joins_segments and set(symbols[1:]) == {"-"} else 0


def _loss_bytes(stage: Stage) -> float:
    if not stage.last:
        return 0.0
    geometry, element = stage.run.geometry, stage.run.precision.element_bytes
    logits = stage.tokens * stage.vocabulary_weights / geometry.hidden * (element + 4)
    if stage.execution.loss_bytes is not None:
        logits = stage.execution.loss_bytes
    return (1 + geometry.mtp_depth) * (
        4 * stage.tokens * geometry.hidden * element + logits
    ) + stage.execution.extra_loss_bytes
