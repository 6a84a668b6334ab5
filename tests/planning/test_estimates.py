"""What `plan` says of published models, and of runs that it has no formula for."""

import json
import shlex

import pytest
import torch
import transformers

from tests.runs import tensors, train, yunmo
from yunmo_megatron.cli import main

DECODER = (
    "--swiglu --normalization RMSNorm --disable-bias-linear --untie-embeddings-and-output-weights --bf16 "
    "--position-embedding-type rope --seq-length 4096 --micro-batch-size 1 --global-batch-size 256 --train-iters 1 "
    "--lr 1e-4 --tokenizer-type NullTokenizer --mock-data"
)
LLAMA = (
    "--num-layers 32 --hidden-size 4096 --ffn-hidden-size 14336 --num-attention-heads 32 --group-query-attention "
    "--num-query-groups 8"
)
DEEPSEEK = (
    "--num-layers 61 --hidden-size 7168 --ffn-hidden-size 18432 --num-attention-heads 128 --multi-latent-attention "
    "--q-lora-rank 1536 --kv-lora-rank 512 --qk-head-dim 128 --qk-pos-emb-head-dim 64 --v-head-dim 128 --qk-layernorm "
    "--num-experts 256 --moe-layer-freq [0]*3+[1]*58 --moe-ffn-hidden-size 2048 --moe-router-topk 8 "
    "--moe-shared-expert-intermediate-size 2048 --vocab-size 129280"
)
D = "--recipe tiny-dense --num-layers 1 --seq-length 32"


@pytest.fixture
def plan(capsys, tmp_path, monkeypatch):
    """Planning only looks whether Transformer Engine is there."""
    (tmp_path / "transformer_engine.py").touch()
    monkeypatch.syspath_prepend(tmp_path)

    def run(flags):
        status = main(["plan", "--json", "--device", "cuda", *shlex.split(flags)])
        out, err = capsys.readouterr()
        return err if status else json.loads(out)

    return run


@pytest.mark.parametrize(
    ("flags", "published"),
    [
        (f"{LLAMA} --vocab-size 128256", 8.03e9),
        (f"{LLAMA} --vocab-size 32000 --num-experts 8 --moe-router-topk 2", 46.7e9),
        (DEEPSEEK, 671e9),
        (f"{DEEPSEEK} --mtp-num-layers 1", 671e9),
    ],
    ids=["llama-3", "mixtral", "deepseek-v3", "deepseek-v3-with-mtp"],
)
def test_the_weights_of_published_models(plan, flags, published):
    answer = plan(f"{DECODER} {flags}")
    assert answer["parameters"] == pytest.approx(published, rel=0.002)
    assert (answer["mtp_parameters"] > 11e9) == ("--mtp" in flags)


@pytest.mark.parametrize(
    ("recipe", "world", "model_type", "fields"),
    [
        ("llama-3-8b", 4, "llama", {"vocab_size": 128_256, "intermediate_size": 14_336, "num_key_value_heads": 8}),
        ("qwen3-30b-a3b", 16, "qwen3_moe", {"num_hidden_layers": 48, "head_dim": 128}),
        ("qwen3-next-80b-a3b", 32, "qwen3_next", {}),
    ],
)
def test_a_recipe_fits_and_has_the_weights_of_transformers_model(plan, recipe, world, model_type, fields):
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(model_type, **fields))
    answer = plan(f"--recipe {recipe} --world-size {world}")
    assert answer["fits"] and answer["parameters"] == pytest.approx(model.num_parameters(), rel=1e-4)


@pytest.mark.parametrize(
    "flags",
    [
        "--hybrid-layer-pattern G-*- --linear-num-key-heads 2 --linear-num-value-heads 4 --linear-key-head-dim 8 "
        "--linear-value-head-dim 12",
        "--num-layers 4 --num-experts 4 --moe-layer-freq [0]*3+[1] --moe-ffn-hidden-size 32",
        "--num-layers 4 --num-experts 4 --moe-layer-freq 2 --moe-shared-expert-intermediate-size 64",
        "--mtp-num-layers 1",
        "--position-embedding-type learned_absolute --max-position-embeddings 200",
    ],
)
def test_the_count_is_that_of_the_model_that_megatron_builds(capsys, start, flags):
    assert main(["plan", "--json", "--recipe", "tiny-dense", *flags.split()]) == 0
    answer = json.loads(capsys.readouterr().out)
    stored = sum(
        own.numel() for own in tensors(start(f"--recipe tiny-dense {flags}"), "optimizer.state.exp_avg.").values()
    )
    assert answer["parameters"] + answer["mtp_parameters"] == pytest.approx(stored, rel=0.01)


@pytest.mark.parametrize(
    ("flags", "unknown", "cause"),
    [
        ("--recipe hybrid-1b --hybrid-layer-pattern M-+-", "parameters", "Mamba"),
        (
            "--recipe dense-1b --use-megatron-fsdp --ckpt-format fsdp_dtensor --no-patch fused-ops,fused-loss",
            "memory",
            "--use-megatron-fsdp",
        ),
    ],
)
def test_it_says_when_it_cannot_tell(plan, flags, unknown, cause):
    answer = plan(flags)
    assert answer[unknown] is None and answer["fits"] is None and cause in " ".join(answer["notes"])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--recipe hybrid-1b --hybrid-layer-pattern K-Z-", "unknown layer 'Z'"),
        ("--recipe tiny-dense --num-layers 100000000", "10,000"),
        ("--recipe tiny-dense --world-size 1000000007", "1,048,576"),
    ],
)
def test_what_is_past_its_limits_is_refused(plan, flags, message):
    assert message in plan(flags)


@pytest.mark.parametrize(
    "flags",
    [
        "--use-megatron-fsdp",
        "--window-size 16,0",
        "--recompute-granularity selective",
        "--recompute-granularity selective --patch activation-checkpointing",
        "--mtp-num-layers 1 --patch activation-offload",
        "--exit-on-missing-checkpoint",
    ],
)
def test_plan_and_train_give_one_answer(flags):
    (status,), output = yunmo(f"plan {D} {flags}")
    run = train(f"{D} --train-iters 1 {flags}", succeeds=status == 0)
    assert run.losses if status == 0 else (run.statuses, run.output) == ([2], output)


PIPELINE = "--world-size 2 --pipeline-model-parallel-size 2 --num-layers 4"


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (f"{PIPELINE} --decoder-first-pipeline-num-layers 5", "--decoder-first-pipeline-num-layers"),
        (f"{PIPELINE} --decoder-first-pipeline-num-layers 1 --decoder-last-pipeline-num-layers 1", "other 0 stages"),
        ("--num-layers 2 --decoder-last-pipeline-num-layers 1", "--decoder-last-pipeline-num-layers"),
        (f"{PIPELINE} --num-layers-per-virtual-pipeline-stage 3", "a pipeline stage's 2 layers"),
        ("--lr-decay-style WSD", "--lr-wsd-decay-iters"),
        ("--num-experts 4 --moe-router-topk 5", "--moe-router-topk 5"),
        ("--num-experts 4 --moe-router-num-groups 3 --moe-router-group-topk 1", "--moe-router-num-groups 3"),
        ("--log-interval 0", "--log-interval"),
        ("--num-query-groups 0", "--num-query-groups"),
        ("--global-batch-size 0", "--global-batch-size"),
        ("--kv-channels 7", "even width"),
        ("--hidden-size 62", "--kv-channels"),
        ("--min-lr 1", "--min-lr"),
        ("--max-position-embeddings 8", "--max-position-embeddings"),
        ("--optimizer muon --muon-tp-mode layer_sharded", "--muon-no-split-qkv"),
    ],
)
def test_a_value_that_cannot_work_is_refused(plan, flags, named):
    assert named in plan(f"--recipe tiny-dense {flags}")


def test_an_uneven_pipeline_that_adds_up_is_accepted(plan):
    assert plan(f"--recipe tiny-dense {PIPELINE} --decoder-first-pipeline-num-layers 3")["fits"]
