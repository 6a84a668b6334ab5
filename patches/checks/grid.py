"""The runs that `tp-2d` can serve. The planner checks that their sizes divide."""

from collections.abc import Iterator

from yunmo_megatron import Options, Run
from yunmo_megatron.errors import refusal

REFUSED = [
    # Each of these reads the residual stream, or a weight, as if a rank had all of its channels.
    *("moe-shortcut-connection", "experimental-attention-variant", "moe-use-upcycling"),
    *("heterogeneous-layers-config-path", "heterogeneous-layers-config-encoded-json", "tensor-metrics", "test-mode"),
    "enable-mhc-connections",
    # And these go round the layers' own forward passes, constructors or process groups.
    *("overlap-moe-expert-parallel-comm", "enable-cuda-graph", "external-cuda-graph", "batch-invariant-mode"),
    *("init-model-with-meta-device", "dynamic-context-parallel"),
]


def grid_problems(run: Run, options: Options) -> Iterator[str]:
    args = run.args
    if run.backend.uses_te:
        yield (
            "Patch 'tp-2d' has linear layers of its own, and this run has Transformer Engine's "
            f"({run.backend.reason}). Drop one of the two."
        )
    for present, flag in (
        *((True, flag) for flag in run.weight_sharding_flags),
        (args.mlp_chunks_for_training > 1, "mlp-chunks-for-training"),
        (args.cuda_graph_impl != "none", f"cuda-graph-impl {args.cuda_graph_impl}"),
        (args.position_embedding_type == "mrope", "position-embedding-type mrope"),
        (args.ckpt_format != "torch_dist", f"ckpt-format {args.ckpt_format}"),
        ((args.tensor_parallel_num_sequence_shards or 0) > run.mesh.tensor, "tensor-parallel-num-sequence-shards"),
    ):
        if present:
            yield str(refusal("tp-2d", flag))
    if args.optimizer not in ("adam", "sgd", "lion") and "optimizer" not in run.features:
        yield f"Megatron's --optimizer {args.optimizer} knows matrices that are split one way. Use --patch muonclip."
