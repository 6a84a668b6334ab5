"""What `muonclip_for_model` decides for each weight, and the states that it loads."""

import copy
import random
from pathlib import Path

import pytest
import torch
import transformers
from torch import nn

from tests import oracles
from tests.compare import assert_close
from tests.optim.models import QWEN_EXPERTS, SHARED, SIZES, backward, build, whole
from yunmo_megatron.optim import Matrices, MuonClip, Section, families, muonclip_for_model, register_weight
from yunmo_megatron.optim.matrices import pieces


def first_update(model, weight, **arguments):
    optimizer = muonclip_for_model(model, lr=1.0, weight_decay=0.0, qk_clip_enabled=False, **arguments)
    weight.grad, before = torch.randn_like(weight), weight.detach().clone()
    optimizer.step()
    return before - weight.detach(), optimizer


class Mixer(nn.Module):
    def __init__(self):
        super().__init__()
        self.both = nn.Linear(8, 12)


def test_an_unknown_weight_is_named_until_the_user_places_it(monkeypatch):
    monkeypatch.setattr(families, "RULES", list(families.RULES))
    model = nn.Sequential(Mixer())
    with pytest.warns(UserWarning, match=r"cannot place 0\.both\.weight.*register_weight"):
        assert "NOT PLACED" in first_update(model, model[0].both.weight)[1].describe()
    register_weight("Mixer", "both", lambda module, shape: Matrices(Section("a", 4), Section("b", 8)))
    update, optimizer = first_update(model, weight := model[0].both.weight)
    assert_close(update.split([4, 8]), [oracles.muon_update(part) for part in weight.grad.split([4, 8])], 1e-4)
    assert optimizer.describe().splitlines() == ["0.both.weight  Muon: a 4x8, b 8x8", "0.both.bias    AdamW: vector"]


@pytest.mark.parametrize("head", ["SequenceClassification", "TokenClassification", "QuestionAnswering"])
def test_a_head_of_any_kind_takes_adamw(head):
    model = getattr(transformers, f"LlamaFor{head}")(transformers.LlamaConfig(**SIZES, num_labels=5))
    lines = [line for line in muonclip_for_model(model).describe().splitlines() if "Muon" in line]
    assert len(lines) == 7 and all("layers.0" in line for line in lines)


@pytest.mark.parametrize(
    ("kind", "name", "heads"),
    [
        ("llama", "model.layers.0.self_attn.k_proj", lambda w: w.split(8)),
        ("gpt2", "transformer.h.0.attn.c_attn", lambda w: w.split(8, 1)),
        ("deepseek_v3", "model.layers.0.self_attn.kv_b_proj", lambda w: w.split([8, 6] * 4)),
    ],
)
def test_per_head_orthogonalizes_each_head(kind, name, heads):
    model = build(kind)
    update, _ = first_update(model, weight := model.get_submodule(name).weight, per_head=True)
    assert_close(heads(update), [oracles.muon_update(head) for head in heads(weight.grad)], 1e-4)


def test_the_pieces_of_any_sharding_cover_each_entry_once():
    rng = random.Random(0)
    for _ in range(100):
        sizes = [rng.randint(1, 4) for _ in range(rng.randint(1, 3))]
        rows, ranks = sum(sizes) * rng.randint(1, 4), rng.randint(1, 5)
        cuts = [0, *sorted(rng.choices(range(rows + 1), k=ranks - 1)), rows]
        shards = [((range(cuts[rank], cuts[rank + 1]),), (range(3),)) for rank in range(ranks)]
        matrices, weight = Matrices(*(Section("", size) for size in sizes)), torch.arange(rows * 3).view(rows, 3)
        found = [
            [
                piece.of(weight[cuts[rank] : cuts[rank + 1]]).flatten()
                for piece in pieces(matrices, (rows, 3), shards, rank)
            ]
            for rank in range(ranks)
        ]
        for parts, wanted in zip(zip(*found, strict=True), weight.view(-1, sum(sizes), 3).split(sizes, 1), strict=True):
            assert torch.equal(torch.cat(parts), wanted.flatten())


def test_a_state_of_the_first_release_loads_whole_and_goes_on():
    saved = torch.load(Path(__file__).parents[1] / "fixtures/muonclip-v1/state.pt")
    model, moved = build("qwen2_moe", num_key_value_heads=2, **QWEN_EXPERTS, **SHARED), "shared_expert_gate"
    model.load_state_dict(saved["model"])
    optimizer = muonclip_for_model(model)
    with pytest.warns(UserWarning, match=f"changed between Muon and AdamW.*{moved}"):
        optimizer.load_state_dict(saved["optimizer"])
    assert len(optimizer.state) == len(saved["optimizer"]["state"]) == len(saved["model"])
    backward(model, 2)
    optimizer.step()
    for name, after in model.state_dict().items():
        step, released = after - saved["model"][name], saved["next"][name] - saved["model"][name]
        if moved in name:
            assert torch.cosine_similarity(step, released) > 0.8
        else:
            assert_close({name: step}, {name: released}, 1e-3)


def test_a_state_reloads_bit_for_bit_and_not_into_another_model():
    model, twin = (build("qwen3_next").bfloat16() for _ in range(2))
    optimizer, reloaded = muonclip_for_model(model, lr=1e-3), muonclip_for_model(twin)
    backward(model, 0)
    optimizer.step()
    twin.load_state_dict(model.state_dict())
    reloaded.load_state_dict(state := copy.deepcopy(optimizer.state_dict()))
    for own, its_optimizer in ((model, optimizer), (twin, reloaded)):
        backward(own, 1)
        its_optimizer.step()
    assert_close(whole(twin.named_parameters()), whole(model.named_parameters()), 0)
    with pytest.raises(ValueError, match="Build the model as it was"):
        muonclip_for_model(build("llama")).load_state_dict(state)
    with pytest.raises(ValueError, match="Upgrade"):
        reloaded.load_state_dict(state | {"version": 3})


@pytest.mark.parametrize("part", ["", "model.layers.0.mlp"])
def test_weights_replaced_after_the_optimizer_was_built_are_an_error(part):
    model = build("llama")
    optimizer, module = muonclip_for_model(model), model.get_submodule(part)
    backward(model, 0)
    optimizer.step()
    module.load_state_dict(copy.deepcopy(module.state_dict()), assign=True)
    backward(model, 1)
    with pytest.raises(RuntimeError, match=f"{part}.*after fully_shard"):
        optimizer.step()


def test_weights_flattened_after_the_optimizer_was_built_do_not_fall_to_adamw():
    model = build("llama")
    optimizer, weight = muonclip_for_model(model), model.model.layers[0].mlp.up_proj.weight
    weight.data = weight.data.flatten()
    with pytest.raises(ValueError, match=r"up_proj.*use FSDP2"):
        optimizer.step()


def test_unfrozen_weights_are_named_and_then_step_as_if_they_had_never_been_frozen():
    model, twin, resumed = (build("phi3") for _ in range(3))
    for own in (model, resumed):
        own.model.requires_grad_(False)
    optimizers = [muonclip_for_model(own, lr=0.0, weight_decay=0.0) for own in (model, twin, resumed)]
    backward(model.requires_grad_(), 0)
    model.lm_head.zero_grad()
    with pytest.warns(UserWarning, match=r"embed_tokens.*add_param_group"):
        optimizers[0].step()
    for own, optimizer in ((model, optimizers[0]), (resumed.requires_grad_(), optimizers[2])):
        optimizer.add_param_group({"params": own.model.parameters()})
    for own, optimizer in ((model, optimizers[0]), (twin, optimizers[1])):
        for group in optimizer.param_groups:
            group["lr"] = 0.01
        backward(own, 0)
        optimizer.step()
    assert_close(whole(model.named_parameters()), whole(twin.named_parameters()), 1e-6)
    optimizers[2].load_state_dict(optimizers[0].state_dict())
    torch.testing.assert_close(*(optimizers[index].state_dict()["state"] for index in (0, 2)), rtol=0, atol=0)


def test_dbrx_has_all_experts_in_one_matrix():
    experts = {"ffn_hidden_size": 32, "moe_num_experts": 4}
    config = transformers.DbrxConfig(d_model=32, n_heads=4, n_layers=1, vocab_size=64, ffn_config=experts)
    mlp = transformers.models.dbrx.modeling_dbrx.DbrxExpertGLU(config.ffn_config)
    for weight in mlp.parameters():
        update, _ = first_update(mlp, nn.init.zeros_(weight))
        assert_close(update.chunk(4), [oracles.muon_update(own) for own in weight.grad.chunk(4)], 1e-4)


@pytest.mark.parametrize(
    ("shapes", "unplaced"),
    [({"w1": (4 * 6, 8)}, "w1"), ({"o": (8, 2, 4)}, "o"), ({"up_proj": (4, 8, 12), "down_proj": (4, 6, 8)}, "up_proj")],
)
def test_a_familiar_name_on_a_weight_that_may_be_fused_is_not_guessed(shapes, unplaced):
    experts = nn.ParameterDict({name: torch.zeros(shape) for name, shape in shapes.items()})
    with pytest.warns(UserWarning, match=f"cannot place {unplaced}: .* may hold"):
        muonclip_for_model(experts, qk_clip_enabled=False)


def test_the_heads_of_an_attention_module_are_no_output_heads():
    attention = type("Attention", (nn.ModuleDict,), {})({"q_head": nn.Linear(8, 8, bias=False)})
    with pytest.warns(UserWarning, match="cannot place q_head.*Using Muon"):
        muonclip_for_model(attention, qk_clip_enabled=False)


@pytest.mark.parametrize(("dtype", "beta"), [(torch.float16, 0.95), (torch.bfloat16, 0.999)])
def test_adamws_second_moment_of_a_16_bit_weight_neither_vanishes_nor_sticks(dtype, beta):
    weight, twin = torch.zeros(64, dtype=dtype, requires_grad=True), torch.zeros(64, dtype=torch.float64)
    optimizer = MuonClip([weight], lr=1e-3, adamw_betas=(0.9, beta))
    adamw = torch.optim.AdamW([twin], 1e-3, (0.9, beta), weight_decay=0.1)
    for step in range(200):
        weight.grad = (torch.randn(64) * 1e-4 * (step % 20 == 0)).to(dtype)
        twin.grad = weight.grad.double()
        optimizer.step()
        adamw.step()
        if step == 100:
            optimizer.load_state_dict(optimizer.state_dict())
    assert_close(optimizer.state[weight]["exp_avg_sq"], adamw.state[twin]["exp_avg_sq"], 1e-4)
    assert_close(weight, twin, 0.1)
