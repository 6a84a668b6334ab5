"""Each repair in `compat`: the run that needs it works, and fails or goes wrong once that repair is taken out."""

from functools import partial

import pytest

from tests.compare import relative_error
from tests.ranks import on_ranks
from tests.runs import CP, EP, PP, SMALL, TP, cached_gradients, gradients, train, yunmo
from tests.training.test_layouts import MLA, TIED

DENSE, KDA = "--recipe tiny-dense --num-layers 1", "--recipe tiny --hybrid-layer-pattern K-"


def take_out(repair):
    from yunmo_patches.compat import patch

    count = len(patch.changes) + len(patch.aliases)
    patch.changes[:] = [change for change in patch.changes if repair not in f"{change.target} {change.anchor}"]
    patch.aliases[:] = [alias for alias in patch.aliases if repair not in alias.name]
    assert len(patch.changes) + len(patch.aliases) < count


def error_on_two_ranks(start, model, flags, **options):
    """The largest relative error of a gradient, against one rank."""
    expected = cached_gradients(f"{model} {SMALL}", start(model))[1]
    actual = gradients(f"{model} {SMALL} {flags}", start(model), 2, **options)[1]
    return max(relative_error(actual[key], expected[key]) for key in expected)


def without(repair):
    return {"prepare": partial(take_out, repair)}


@pytest.mark.parametrize(
    ("repair", "world", "flags", "symptom"),
    [
        ("compile_helpers", 1, KDA, "C++ dataset helper"),
        ("fla.modules", 1, KDA, "FLA"),
        ("resolve_hybrid_stack_spec", 1, KDA, "error"),
        ("validate_args", 1, DENSE, "error"),
        ("legacy_soap", 1, f"{DENSE} --optimizer muon", "emerging"),
        ("LayerWiseDistributedOptimizer", 2, f"{DENSE} --optimizer muon --use-distributed-optimizer", "error"),
        ("DotProductAttention", 1, f"{MLA} --no-patch attention-init", "k_channels"),
        ("QuantizedTensor", 1, f"{MLA} --no-patch attention-init", "isinstance"),
        ("is_inference_column_parallel_linear", 1, f"{DENSE} --mtp-num-layers 1", "isinstance"),
        ("WrappedTorchNorm", 2, f"{DENSE} {TP} 2 --sequence-parallel", "sequence parallel not supported"),
    ],
    ids=lambda value: str(value).split()[0],
)
def test_a_run_that_stock_cannot_start(repair, world, flags, symptom):
    command = f"{flags} {SMALL} --train-iters 1"
    assert len(train(command, world).losses) == 1
    broken = train(command, world, succeeds=False, **without(repair))
    assert symptom in broken.output + broken.log and not broken.losses


@pytest.mark.parametrize(
    ("repair", "model", "flags"),
    [
        ("return instance", DENSE, "--sequence-parallel"),
        ("get_query_key_value_tensors", MLA, ""),
        ("MLASelfAttention.__init__", MLA, ""),
        ("compute_language_model_loss", DENSE, "--no-patch fused-loss"),
    ],
    ids=["norms", "shared-key", "latent-norm", "padding"],
)
def test_a_gradient_that_stock_gets_wrong_under_tensor_parallelism(start, repair, model, flags):
    errors = [error_on_two_ranks(start, model, f"{TP} 2 {flags}", **options) for options in ({}, without(repair))]
    assert errors[0] < 1e-5 and errors[1] > 1e-2


@pytest.mark.parametrize(
    ("model", "world", "layout", "repair", "symptom"),
    [
        (
            f"{MLA} --rope-type yarn --num-layers 1",
            3,
            f"{CP} 3 --context-parallel-algo hybrid_cp_algo",
            "compat.keep_first_yarn_table_whole",
            "is invalid for input",
        ),
        (
            "--recipe tiny-moe --hybrid-layer-pattern +E",
            4,
            f"{TP} 2 --sequence-parallel {EP} 2",
            "cpu.gather_uneven_rows",
            "invalid tensor size",
        ),
    ],
    ids=["yarn-cp3", "expert-tp2-ep2"],
)
def test_a_layout_that_stock_crashes_on(start, model, world, layout, repair, symptom):
    command = f"{model} {SMALL} {layout}"
    actual, expected = gradients(command, start(model), world)[1], gradients(f"{model} {SMALL}", start(model))[1]
    assert max(relative_error(actual[key], expected[key]) for key in expected) < 1e-5
    assert symptom in train(f"{command} --train-iters 1 --no-patch {repair}", world, succeeds=False).output


def test_an_fp32_residual_in_bf16_gives_the_gradients_of_fp32(start):
    model = "--recipe tiny-moe --hybrid-layer-pattern K-+E --moe-router-topk 4"
    assert error_on_two_ranks(start, model, f"--bf16 --fp32-residual-connection {PP} 2") < 5e-2


@pytest.mark.parametrize(
    ("flags", "message", "remedy"),
    [
        (f"{KDA} --linear-num-value-heads 8", "(4) and --linear-num-value-heads (8)", "--linear-num-key-heads 8"),
        (f"{KDA} --linear-key-head-dim 8", "(8) and --linear-value-head-dim (16)", None),
        (f"{KDA} --normalization LayerNorm --overlap-grad-reduce", "never reads the bias", "--normalization RMSNorm"),
        (
            f"{DENSE} --quick-geglu --set megatron.swiglu=false --set megatron.disable-bias-linear=false",
            "Add --no-bias-gelu-fusion",
            "--no-bias-gelu-fusion --mtp-num-layers 2 --mtp-hsm",  # which also reads the device's seed
        ),
        (f"{DENSE} --num-experts 4 --moe-num-hash-layers 1", "only in hybrid stacks", None),
    ],
    ids=["heads", "widths", "unused-bias", "quick-geglu", "hash"],
)
def test_plan_refuses_what_megatron_would_stop_on_later(flags, message, remedy):
    statuses, output = yunmo(f"plan {flags}")
    assert statuses == [2] and message in " ".join(output.split())
    if remedy:
        assert len(train(f"{flags} {remedy} {SMALL} --train-iters 2").losses) == 2


def test_resuming_the_distributed_optimizer(tmp_path):
    command = f"{DENSE} {SMALL} --use-distributed-optimizer --train-iters 5"
    unbroken = train(f"{command} --save {tmp_path} --save-interval 2", 2).losses[2:]
    resume = f"{command} --load {tmp_path} --ckpt-step 2"
    assert train(resume, 2).losses == unbroken
    assert not train(resume, 2, succeeds=False, **without("DistributedOptimizer.state_dict")).losses
    assert train(resume, 2, **without("s['step'] = step")).losses != pytest.approx(unbroken, rel=1e-4)


def test_ranks_whose_data_fills_the_buckets_in_different_orders():
    """An expert is chunked on one rank and not on the other. Reductions overlap from the second step on."""
    common = "--recipe tiny-moe --hybrid-layer-pattern +E --moe-router-load-balancing-type none"
    common += " --seq-length 96 --micro-batch-size 1 --global-batch-size 2 --train-iters 8"
    chunks = "--set engine.feed_forward_chunk_tokens=24 --set engine.feed_forward_serial_backward=true"
    expected, overlapped = train(common, 2), f"{common} {chunks} --overlap-grad-reduce --ddp-bucket-size 1"
    train(overlapped, 2).assert_losses_match(expected, 1e-5)
    broken = train(overlapped, 2, succeeds=False, **without("register_grad_ready"))  # gloo notices unequal sizes
    assert broken.losses[0] == pytest.approx(expected.losses[0]) and len(broken.losses) < 8


def reduce_with_the_last_layer_left_out():
    """With two optimizer instances Megatron tolerates a bucket that does not fill. Gives the first layer's error."""
    import torch
    import torch.distributed as dist
    from megatron.core import parallel_state
    from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
    from megatron.core.transformer import TransformerConfig

    from yunmo_megatron import apply

    apply("compat,cpu", defaults=False)
    parallel_state.initialize_model_parallel(num_distributed_optimizer_instances=2)
    torch.manual_seed(0)
    layers, inputs = torch.nn.Sequential(*(torch.nn.Linear(16, 16, bias=False) for _ in range(3))), torch.randn(4, 16)
    expected = torch.autograd.grad(layers[:2](inputs).square().sum() / 4, layers[0].weight)[0]
    reduction = DistributedDataParallelConfig(
        overlap_grad_reduce=True, use_distributed_optimizer=True, num_distributed_optimizer_instances=2, bucket_size=1
    )
    wrapper = DistributedDataParallel(TransformerConfig(num_layers=1, num_attention_heads=1), reduction, layers)
    for used in (3, 3, 2):
        wrapper.zero_grad_buffer()
        layers[:used](inputs[dist.get_rank()]).square().sum().backward()
        wrapper.finish_grad_sync()
    return relative_error(*(whole.chunk(2)[dist.get_rank() % 2] for whole in (layers[0].weight.main_grad, expected)))


def test_a_bucket_that_does_not_fill_holds_no_other_back():
    assert max(on_ranks(reduce_with_the_last_layer_left_out, 4)) < 1e-6


def fuse_weight_gradients(repair=None):
    """As `fused-ops` does on a GPU."""
    from yunmo_megatron import Patch, apply
    from yunmo_patches.fused_ops.weight_gradients import fused_weight_gradients

    fusing = Patch("fusing", "Adds weight gradients straight to the buffer")
    fusing.setup(fused_weight_gradients)
    apply([fusing], defaults=False)
    if repair:
        take_out(repair)


def test_a_tied_table_on_the_stage_of_multi_token_prediction(start):
    model = f"{TIED} --mtp-num-layers 1 --mtp-loss-scaling-factor 1"
    layout = f"{PP} 2 --deterministic-mode"
    errors = [
        error_on_two_ranks(start, model, layout, prepare=partial(fuse_weight_gradients, repair))
        for repair in (None, "setup_embeddings_and_output_layer")
    ]
    assert errors[0] < 1e-5 and errors[1] > 1e-2
    assert not train(f"{model} {SMALL} {layout} --load {start(model)}", 2, succeeds=False, **without("GPTModel")).losses
