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
from yunmo_megatron.optim import Matrices, Section, families, muonclip_for_model, register_weight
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


def test_weights_replaced_after_the_optimizer_was_built_are_an_error():
    model = build("llama")
    optimizer = muonclip_for_model(model)
    model.load_state_dict(copy.deepcopy(model.state_dict()), assign=True)
    backward(model, 0)
    with pytest.raises(RuntimeError, match="after fully_shard"):
        optimizer.step()
