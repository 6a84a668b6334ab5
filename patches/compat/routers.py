"""The keys of a recipe's `model` section that change how a sigmoid router weighs and groups its experts."""

from __future__ import annotations

from collections.abc import Iterator

from yunmo_megatron import Changes, Options, Run, Settings

changes = Changes()
_ROUTING = "megatron.core.transformer.moe.moe_utils"
MODEL_KEYS = "moe_renormalize", "moe_group_top_scores"


@changes.rewrite(
    f"{_ROUTING}:topk_routing_with_score_function", "topk > 1", becomes="renormalize_scores(topk)", proof=False
)
def renormalize_scores(settings: Settings, topk: int) -> bool:
    if settings.model.moe_renormalize is None:
        return topk > 1
    settings.mark_fired("renormalize_scores")
    return settings.model.moe_renormalize


@changes.rewrite(
    f"{_ROUTING}:group_limited_topk",
    "topk // group_topk",
    becomes="rank_expert_groups(topk // group_topk)",
    proof=False,
)
def rank_expert_groups(settings: Settings, stock: int) -> int:
    if settings.model.moe_group_top_scores is None:
        return stock
    settings.mark_fired("rank_expert_groups")
    return settings.model.moe_group_top_scores


def router_problems(run: Run, options: Options) -> Iterator[str]:
    args, model = run.args, run.geometry.model
    if not args.num_experts:
        return
    for key in (key for key in MODEL_KEYS if getattr(model, key) is not None):
        for flag in (flag for flag in ("moe-router-fusion", "batch-invariant-mode") if run.flags.get(flag)):
            yield f"The router's kernel under --{flag} cannot honour model.{key}. Drop the flag."
    if model.moe_renormalize is not None and args.moe_router_score_function == "softmax":
        yield "model.moe_renormalize is for sigmoid scores. A softmax is renormalized unless --moe-router-pre-softmax."
    if (model.moe_group_top_scores or 0) > (size := args.num_experts // (args.moe_router_num_groups or 1)):
        yield f"model.moe_group_top_scores is above the {size} experts of a group. Lower it."
