"""What `train` checks before it starts, and the Megatron flags that it sets where the user has not."""

from importlib.util import find_spec

from yunmo_megatron.errors import ConfigError, refusal
from yunmo_megatron.model.geometry import Geometry
from yunmo_megatron.planning.layout import check_layout
from yunmo_megatron.planning.plan import Plan
from yunmo_megatron.training.flags import to_namespace

_OTHER_DATASETS = ("sft", "fim-data", "use-varlen-dataset", "sequence-packing-scheduler", "dynamic-context-parallel")


def geometry_of(plan: Plan) -> Geometry:
    return Geometry.of(to_namespace(plan.final_flags), plan.selection.model)


def uses_transformer_engine(plan: Plan) -> bool:
    installed = plan.selection.device == "cuda" and find_spec("transformer_engine") is not None
    return installed and plan.flags.get("transformer-impl") != "local"


def check_plan(plan: Plan, world: int) -> None:
    flags, selection, geometry = plan.flags, plan.selection, geometry_of(plan)
    args = geometry.args
    if geometry.hybrid and args.num_layers not in (None, len(geometry.layers)):
        raise ConfigError(f"--num-layers {args.num_layers} contradicts --hybrid-layer-pattern, which sets the layers.")
    if geometry.hybrid and args.num_experts and "E" not in args.hybrid_layer_pattern:
        raise ConfigError("--num-experts is set, but --hybrid-layer-pattern has no layer of experts, E.")
    if not (args.train_iters or args.train_samples):
        raise ConfigError("--train-iters must be set, and positive.")
    if "lr" not in flags and "muonclip" not in selection:
        raise ConfigError("--lr must be set.")
    for flag in _OTHER_DATASETS:
        if flag in flags:
            raise ConfigError(f"--{flag} needs a forward step of your own. Start your script with `yunmo run`.")
    if "non-persistent-ckpt-type" in flags or "non-persistent-save-interval" in flags:
        raise ConfigError("A restart would not find --non-persistent-* checkpoints. Use --save-retain-interval.")
    if "async-save" in flags and find_spec("nvidia_resiliency_ext") is None:
        raise ConfigError("--async-save needs the package nvidia-resiliency-ext. Install it, or drop the flag.")
    for patch in selection.patches:
        if refused := [flag for flag in patch.refuses if flags.get(flag)]:
            raise refusal(patch.name, refused[0])
    engine = uses_transformer_engine(plan)
    if args.dataloader_inter_document_masking and args.context_parallel_size > 1 and engine:
        raise ConfigError("Packed documents under context parallelism need --transformer-impl local.")
    if args.dataloader_inter_document_masking and not engine and "attention-init" not in selection:
        raise ConfigError("--dataloader-inter-document-masking needs the patch 'attention-init'.")
    if args.dataloader_inter_document_masking and args.mtp_num_layers and args.context_parallel_size > 1:
        raise ConfigError("Multi-token prediction on packed documents needs --context-parallel-size 1.")
    check_layout(geometry, world, selection.options, needs_ulysses=not engine)


def require_a_device(plan: Plan) -> None:
    if plan.selection.device == "cpu" and "cpu" not in plan.selection:
        raise ConfigError(
            "No GPU is visible, and this recipe needs one. To run it on CPU all the same, add --patch cpu."
        )


def choose_flags(plan: Plan) -> None:
    flags = plan.flags
    # With a mean for each micro-batch, an uneven loss mask would make the gradient depend on the layout.
    plan.default("calculate-per-token-loss")
    # The step guard covers these checks with one wait for the GPU a step, not several a micro-batch.
    plan.default("no-check-for-nan-in-loss-and-grad")
    plan.default("rerun-mode", "disabled")
    plan.default("max-position-embeddings", flags["seq-length"])
    plan.default("eval-iters", 0)
    plan.default("eval-interval", 1000)
    plan.default("no-one-logger")
    if "use-distributed-optimizer" in flags:
        plan.default("dist-ckpt-optim-fully-reshardable")
    if "save" in flags:
        plan.default("save-interval", 1000)
        plan.default("exit-signal-handler")
        if plan.final_flags.get("tokenizer-type") == "NullTokenizer":
            plan.default("no-save-tokenizer-assets")
    if not any(flag in flags for flag in ("train-data-path", "per-split-data-args-path")):
        plan.default("split", "98,2,0" if flags.get("eval-iters") else "100,0,0")
