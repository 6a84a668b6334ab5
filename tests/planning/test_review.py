"""The reviewed columns of the table of Megatron's flags, and what is concluded from them."""

import json
import shlex
from collections import defaultdict
from typing import get_args

import pytest

from tests.ranks import in_a_process
from yunmo_megatron.config.recipe import built_in_recipes, command_line_recipe, load_recipe
from yunmo_megatron.planning.flags import TABLE, BearsOn, Review, Status, normalize, review_of
from yunmo_megatron.planning.review import Findings, bears_on, review_flags, te_flags
from yunmo_megatron.training.plan import make_plan

LINES = json.loads(TABLE.read_text())["flags"]
NOTHING = Findings([], [])


def flags_of(command_line):
    given = command_line_recipe([], [], [], shlex.split(command_line)).megatron
    return {flag: normalize(flag, value) for flag, value in given.items()}


def review(command_line, *, on_te=False, device="cuda", own_script=False):
    return review_flags(flags_of(command_line), on_te=on_te, device=device, own_script=own_script)


def every_variant():
    """Each flag's columns as they stand, and as they are under each condition of `when`."""
    for flag in LINES:
        columns = review_of(flag)
        yield flag, columns
        for overrides in columns.get("when", {}).values():
            yield flag, columns | overrides


def test_every_flag_is_reviewed():
    unreviewed = [
        flag
        for flag, line in LINES.items()
        if line.get("bears_on") not in get_args(BearsOn) or line.get("status") not in get_args(Status)
    ]
    assert not unreviewed, "Read where Megatron uses these flags, and fill in the columns of `Review`."


def test_the_columns_are_well_formed():
    for flag, columns in every_variant():
        status = columns["status"]
        assert set(columns) <= set(Review.__annotations__) and status in get_args(Status), flag
        assert status == "works" or columns["why"].endswith("."), flag
        assert all(type(columns.get(c, True)) is bool for c in ("except_on_te", "except_in_script", "needs_gpu")), flag
        assert (columns.get("needs_package") or "none").isidentifier(), flag
        assert columns["bears_on"] != "nothing" or status in ("no_effect", "refused"), flag
    for flag, line in LINES.items():
        assert ("why" in line) == (line["status"] != "works"), flag
        assert line["status"] == "no_effect" or "except_on_te" not in line, flag
        assert not any({"bears_on", "when"} & set(overrides) for overrides in line.get("when", {}).values()), flag


def test_conditions_name_real_flags_and_values():
    for flag, columns in every_variant():
        conditions = [c for column in ("requires", "conflicts", "only_with", "when") for c in columns.get(column, [])]
        for name, has_value, value in (part.partition("=") for c in conditions for part in c.split("|")):
            assert name in LINES, flag
            if has_value:
                assert normalize(name, value) is not None, flag  # it raises on a value that the flag does not take


def test_flags_that_set_the_same_field_agree():
    kinds, reviews = defaultdict(set), defaultdict(list)
    for flag, line in LINES.items():
        kinds[line["dest"]].add(line["bears_on"])
        # A switch with no constant is one half of a --x, --no-x pair.
        reviews[line["dest"], line.get("const", flag.startswith("no-"))].append(review_of(flag))
    assert [dest for dest, found in kinds.items() if len(found) > 1] == []
    assert [key for key, found in reviews.items() if any(other != found[0] for other in found)] == []


@pytest.mark.parametrize("name", built_in_recipes())
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_built_in_recipe_gives_no_finding(name, device):
    flags = make_plan(load_recipe(name), lambda: "cuda").flags
    assert te_flags(flags) == []
    assert review_flags(flags, on_te=False, device=device) == NOTHING


@pytest.mark.parametrize(
    ("flag", "kind"),
    [
        ("rotary-base", "model"),
        ("original-max-position-embeddings", "model"),
        ("a-flag-of-a-later-megatron", "model"),
        ("lr", "training"),
        ("fp4-format", "training"),
        ("logits-load-dir", "training"),
        ("train-iters", "execution"),
        ("use-megatron-fsdp", "execution"),
        ("use-mcore-models", "nothing"),
        ("inference-dynamic-batching", "nothing"),
    ],
)
def test_what_a_flag_bears_on(flag, kind):
    assert bears_on(flag) == kind


@pytest.mark.parametrize(
    ("command_line", "expected"),
    [
        ("--fp8-format hybrid --fp8-margin 1 --bf16", ["fp8-format"]),
        ("--qk-clip --apply-layernorm-1p --qk-l2-norm", ["qk-clip", "qk-l2-norm"]),
        ("--transformer-impl transformer_engine", ["transformer-impl"]),
        ("--transformer-impl local", []),
        ("--cuda-graph-impl transformer_engine", ["cuda-graph-impl"]),
        ("--cuda-graph-impl local", []),
        ("--attention-backend fused --use-flash-attn --moe-grouped-gemm", []),
        ("--moe-router-fusion --num-experts 8", ["moe-router-fusion"]),
        ("--moe-router-fusion", []),
        ("--qk-l2-norm", ["qk-l2-norm"]),
        ("--qk-l2-norm --num-experts 8", []),
        ("--cpu-offloading-num-layers 0", []),
        ("--tensor-model-parallel-size 2 --tensor-parallel-num-weight-shards 2", []),
        ("--tensor-parallel-num-weight-shards 2", ["tensor-parallel-num-weight-shards"]),
    ],
)
def test_which_flags_need_transformer_engine(command_line, expected):
    assert te_flags(flags_of(command_line)) == expected


def test_the_need_for_transformer_engine_is_no_finding():
    assert review("--fp8-format hybrid") == NOTHING


def test_a_choice_of_kernel_gets_a_notice_on_our_layers_only():
    ours = review("--attention-backend fused")
    assert not ours.refusals and ours.notices[0].startswith("--attention-backend fused has no effect.")
    assert review("--attention-backend fused", on_te=True) == review("--attention-backend auto") == NOTHING


def test_an_idle_flag_is_told_what_it_lacks():
    notice = "--fp8-margin 1 has no effect without --fp8-format. Add that, or drop the flag."
    assert review("--fp8-margin 1") == Findings([], [notice])
    assert review("--fp8-margin 1 --fp8-format hybrid", on_te=True) == review("--fp8-margin 0") == NOTHING


def test_all_problems_come_at_once():
    findings = review("--warmup 1 --fp16-lm-cross-entropy --swiglu --quick-geglu --use-mcore-models")
    assert findings.refusals == [
        "--warmup 1 cannot be used. Megatron has retired it. Use --lr-warmup-fraction.",
        "--fp16-lm-cross-entropy needs --fp16. Add that, or drop the flag.",
        "--quick-geglu does not work together with --swiglu. Drop one of the two.",
    ]
    assert len(findings.notices) == 1


def test_a_degree_of_one_does_not_meet_a_requirement():
    flags = "--tp-comm-overlap --sequence-parallel --tensor-model-parallel-size"
    assert "needs --tensor-model-parallel-size above 1." in review(f"{flags} 1", on_te=True).refusals[0]
    assert review(f"{flags} 2", on_te=True) == NOTHING


def test_flags_that_megatron_sets_by_itself_count():
    assert review("--recompute-modules mlp").notices
    assert review("--recompute-modules mlp --recompute-activations") == NOTHING
    assert review("--group-query-attention --hybrid-layer-pattern K-+-").refusals
    assert review("--group-query-attention --hybrid-layer-pattern K-*-") == NOTHING
    assert review("--mtp-loss-scaling-factor 0.3 --hybrid-layer-pattern K-/K-") == NOTHING


def test_a_script_may_use_what_train_cannot():
    assert "`yunmo run`" in review("--sft").refusals[0]
    assert review("--mask-prob 0.2").notices
    assert review("--sft --mask-prob 0.2", own_script=True) == NOTHING
    assert review("--checkpoint-activations", own_script=True).refusals


def test_a_missing_gpu_is_refused():
    assert review("--profile", device="cpu").refusals == ["--profile needs a GPU. To run on CPU, drop the flag."]
    assert review("--profile") == review("--profile --use-pytorch-profiler", device="cpu") == NOTHING


def test_a_missing_package_is_refused(tmp_path, monkeypatch):
    assert "needs the package userlib" in review("--adlr-autoresume").refusals[0]
    (tmp_path / "userlib").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    assert review("--adlr-autoresume") == NOTHING


def layer_symbols():
    from megatron.core.models.hybrid.hybrid_layer_allocation import Symbols

    return set(Symbols.LAYER_CONFIG_MAP), set(Symbols.MLA_ATTENTION)


def test_the_same_layers_imply_latent_attention_as_in_megatron():
    symbols, latent = in_a_process(layer_symbols)
    assert {s for s in symbols if review(f"--group-query-attention --hybrid-layer-pattern=K{s}").refusals} == latent
