"""`muonclip_for_model` under FSDP2, HSDP, tensor parallelism and DDP, against the formula and against one rank."""

import contextlib
import warnings

import accelerate
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from transformers.modeling_layers import GradientCheckpointingLayer

from tests import oracles
from tests.compare import assert_close
from tests.optim.models import FAMILIES, backward, build, logical_matrices, whole
from tests.ranks import collectives, launch, on_ranks
from yunmo_megatron.optim import muonclip_factory, muonclip_for_model

LR, DECAY, MOMENTUM = 0.02, 0.1, 0.95
CLIPPING = {"lr": LR, "qk_clip_tau": 6.0, "nesterov": True, "adamw_eps": 1e-4}


def shard(model, mesh=None):
    mesh = mesh or init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (*(own for own in model.modules() if isinstance(own, GradientCheckpointingLayer)), model):
        fully_shard(module, mesh=mesh)
    return model


def check_the_formula():
    rank, ranks = dist.get_rank(), dist.get_world_size()
    for kind in FAMILIES:
        model = build(kind) if ranks == 1 else shard(build(kind))
        with warnings.catch_warnings():
            warnings.simplefilter("error")  # the table places every weight
            optimizer = muonclip_for_model(model, lr=LR, weight_decay=DECAY, qk_clip_enabled=False)
        twins = whole(model.named_parameters())
        groups = [{"params": [twin], "weight_decay": DECAY * (twin.dim() > 1)} for twin in twins.values()]
        adamw, momenta = torch.optim.AdamW(groups, LR, (0.9, 0.95)), dict.fromkeys(twins, 0)
        for step in range(2):
            before = whole(model.named_parameters())
            backward(model, step, rank, ranks)
            for name, gradient in whole((name, own.grad) for name, own in model.named_parameters()).items():
                twins[name].grad, momenta[name] = gradient, MOMENTUM * momenta[name] + gradient.double()
            optimizer.step()
            adamw.step()
            for name, after in whole(model.named_parameters()).items():
                assert not torch.equal(after, before[name]), (kind, name)
                update = (before[name].double() * (1 - LR * DECAY) - after) / LR
                expected = [oracles.muon_update(own) for own in logical_matrices(kind, name, momenta[name])]
                pairs = zip(logical_matrices(kind, name, update), expected, strict=True)
                for actual, wanted in pairs if expected else [(after, twins[name])]:
                    assert_close({(kind, name): actual}, {(kind, name): wanted}, 2e-4)


@pytest.mark.parametrize("world", [1, 2, 3])
def test_each_logical_matrix_of_each_family_takes_the_formulas_step(world):
    on_ranks(check_the_formula, world)


def train(model, optimizer, steps, rank=0, ranks=1):
    clipped = 0
    for step in steps:
        backward(model, step, rank, ranks)
        optimizer.step()
        clipped += optimizer.clipper.clipped_heads
    assert clipped
    return whole((name.removeprefix("module."), own) for name, own in model.named_parameters())


def on_one_rank(kind, steps, **arguments):
    """Under a process group the clip takes its maximum over ranks, which here all have the same logits."""
    model = build(kind)
    return train(model, muonclip_for_model(model, **CLIPPING | arguments), steps)


def split_tensors(model, mesh):
    columns = [f"self_attn.{name}_proj" for name in "qkv"] + ["mlp.gate_proj", "mlp.up_proj"]
    plan = dict.fromkeys(columns, ColwiseParallel) | dict.fromkeys(
        ("self_attn.o_proj", "mlp.down_proj"), RowwiseParallel
    )
    for layer in model.model.layers:
        parallelize_module(layer, mesh, {name: style() for name, style in plan.items()})
    return model


def check_two_dimensional_meshes():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("outer", "inner"))
    line = init_device_mesh("cpu", (4,))
    layouts = (
        ("llama", lambda model: split_tensors(model, mesh["inner"])),
        ("llama", lambda model: shard(split_tensors(model, mesh["inner"]), mesh["outer"])),
        *((kind, lambda model: shard(model, mesh)) for kind in ("gpt_oss", "deepseek_v3")),
        ("gpt2", lambda model: shard(model, line)),
    )
    for index, (kind, lay_out) in enumerate(layouts):
        for per_head in (False, True):
            model = lay_out(build(kind))
            optimizer = muonclip_for_model(model, **CLIPPING, per_head=per_head)
            optimizer.bucket_elements = 1500
            share = (mesh["outer"].get_local_rank(), 2) if index else (0, 1)
            assert_close(
                train(model, optimizer, range(3), *share), on_one_rank(kind, range(3), per_head=per_head), 5e-4
            )


def test_hsdp_and_tensor_parallelism_clip_and_step_as_one_rank():
    on_ranks(check_two_dimensional_meshes, 4)


def check_gradients_that_differ_among_ranks():
    """Those of a weight outside DDP, and all under `no_sync`."""
    model, outside = build("llama"), torch.zeros(8, 8, requires_grad=True)
    optimizer = muonclip_for_model(model, lr=1.0, weight_decay=0.0, momentum=0.0, qk_clip_enabled=False)
    optimizer.add_param_group({"params": [outside]})
    wrapper = torch.nn.parallel.DistributedDataParallel(model)
    torch.manual_seed(dist.get_rank())
    for context in (contextlib.nullcontext, wrapper.no_sync):
        with context():
            backward(wrapper, 0, dist.get_rank(), 2)
        outside.grad, weights = torch.randn(8, 8), [outside, model.model.layers[0].mlp.up_proj.weight]
        expected = [own.detach() - oracles.muon_update(own.grad) for own in weights]
        optimizer.step()
        assert_close(weights, expected, 1e-4)


def check_pipeline_stages():
    """The second stage has small logits in a layer of the same name, or no attention."""
    for layers in (1, 0):
        model = build("llama", num_hidden_layers=2, initializer_range=0.02 if dist.get_rank() else 0.3)
        model.model.layers = model.model.layers[1 : 1 + layers] if dist.get_rank() else model.model.layers[:1]
        optimizer = muonclip_for_model(model, lr=0.0, qk_clip_tau=2.0)
        backward(model, 0)
        optimizer.step()
        assert optimizer.clipper.clipped_heads == (0 if dist.get_rank() else 4) and optimizer.clipper.max_logit > 2


def check_ddp():
    model = build("mixtral")
    optimizer = muonclip_for_model(model, **CLIPPING)
    with collectives() as seen:
        weights = train(torch.nn.parallel.DistributedDataParallel(model), optimizer, range(3), dist.get_rank(), 2)
    assert optimizer.replicas is dist.group.WORLD and seen.count("broadcast_") >= 2 * 3
    assert_close(weights, on_one_rank("mixtral", range(3)), 5e-4)
    check_gradients_that_differ_among_ranks()
    check_pipeline_stages()
    return {name: own.tolist() for name, own in weights.items()}


def test_ddp_ranks_share_the_work_and_stay_equal():
    first, second = on_ranks(check_ddp, 2)
    assert first == second


def save_or_resume(folder, resumes):
    model, share = shard(build("deepseek_v3")), (dist.get_rank(), dist.get_world_size())
    optimizer = muonclip_for_model(model, **CLIPPING)
    if not resumes:
        train(model, optimizer, range(2), *share)
        dcp.save(dict(zip("mo", get_state_dict(model, optimizer), strict=True)), checkpoint_id=folder)
        return
    state = dict(zip("mo", get_state_dict(model, optimizer), strict=True))
    dcp.load(state, checkpoint_id=folder)
    set_state_dict(model, optimizer, model_state_dict=state["m"], optim_state_dict=state["o"])
    assert_close(train(model, optimizer, range(2, 4), *share), on_one_rank("deepseek_v3", range(4)), 5e-4)


def test_a_state_saved_on_two_ranks_goes_on_on_three(tmp_path):
    on_ranks(save_or_resume, 2, tmp_path, False)
    on_ranks(save_or_resume, 3, tmp_path, True)


def trainer_losses(folder, state_dict_type, gpu):
    """An unbroken run's, and those of one resumed half-way."""
    rows, found = [torch.arange(start, start + 16) % 64 for start in range(64)], []
    for checkpoint in (None, str(folder / "checkpoint-6")):
        options = {"max_steps": 12, "save_steps": 6, "logging_steps": 1, "report_to": [], "disable_tqdm": True}
        sharding = {"fsdp": True, "fsdp_config": {"state_dict_type": state_dict_type}}
        arguments = transformers.TrainingArguments(folder, use_cpu=not gpu, **options, **sharding)
        if not gpu:  # accelerate offers FSDP only to GPUs, though it runs on gloo too
            accelerate.PartialState().distributed_type = accelerate.DistributedType.MULTI_GPU
        trainer = transformers.Trainer(
            build("mixtral"),
            arguments,
            train_dataset=[{"input_ids": row, "labels": row} for row in rows],
            optimizer_cls_and_kwargs=(muonclip_factory, {"lr": 0.03, "qk_clip_tau": 5.0}),
        )
        trainer.train(checkpoint)
        assert all(isinstance(own, dist.tensor.DTensor) for own in trainer.model.parameters())
        assert trainer.optimizer.optimizer.clipper.max_logit < 9
        found.append([entry["loss"] for entry in trainer.state.log_history if "loss" in entry])
    return found


def check_the_trainer(folder, state_dict_type, gpu=False):
    results, _ = launch(trainer_losses, 2, folder, state_dict_type, gpu, backend="nccl" if gpu else "gloo", gpu=gpu)
    unbroken, resumed = results[0]
    assert len(resumed) == 12 and unbroken[-1] < 0.8 * unbroken[0]
    assert resumed == pytest.approx(unbroken, rel=1e-3 if gpu else 1e-6)


@pytest.mark.parametrize("state_dict_type", ["FULL_STATE_DICT", "SHARDED_STATE_DICT"])
def test_the_trainer_with_fsdp2_trains_saves_and_resumes(tmp_path, state_dict_type):
    check_the_trainer(tmp_path, state_dict_type)
