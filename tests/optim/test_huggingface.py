import copy

import pytest
import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode

from tests import oracles
from tests.compare import assert_close
from tests.optim import models
from yunmo_megatron.optim import muonclip_for_model
from yunmo_megatron.optim.huggingface import parse_optim_args
from yunmo_megatron.optim.huggingface_logits import AttentionCall, max_logits

SIZES = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "initializer_range": 0.3,
}
CONFIGS = {
    "multi-head": lambda: transformers.LlamaConfig(**SIZES, attention_bias=True),
    "grouped": lambda: transformers.Qwen2Config(**SIZES, num_key_value_heads=2),
    "mla": lambda: transformers.DeepseekV3Config(
        **SIZES, num_key_value_heads=4, q_lora_rank=16, kv_lora_rank=16, qk_nope_head_dim=8, qk_rope_head_dim=4,
        v_head_dim=6, n_routed_experts=4, num_experts_per_tok=2, moe_intermediate_size=16, first_k_dense_replace=1,
        n_group=1, topk_group=1,
    ),
}  # fmt: skip


def build(form, implementation="sdpa"):
    return transformers.AutoModelForCausalLM.from_config(CONFIGS[form](), attn_implementation=implementation).train()


def first_layer_maxima(model, tokens, lengths):
    """Through an attention function of the test's own, on an untracked copy, and over the real tokens only."""
    found = []

    def spy(module, q, k, v, mask, scaling, **_):
        q, k = q.permute(2, 0, 1, 3), k.permute(2, 0, 1, 3)
        found.append(oracles.logits(q, k, scale=scaling).amax((0, 2, 3)))
        return v.repeat_interleave(q.shape[2] // v.shape[1], 1).transpose(1, 2), None

    transformers.AttentionInterface.register("spy", spy)
    twin = transformers.AutoModelForCausalLM.from_config(copy.deepcopy(model.config), attn_implementation="spy")
    twin.load_state_dict(model.state_dict())
    for row, length in zip(tokens, lengths, strict=True):
        twin(row[None, :length])
    return torch.stack(found[::2]).amax(0)


@pytest.mark.parametrize("implementation", ["eager", "sdpa"])
@pytest.mark.parametrize("form", CONFIGS)
def test_clipped_heads_land_on_tau_and_the_others_stay(form, implementation):
    model, tokens, lengths = build(form, implementation), torch.randint(64, (2, 20)), [20, 20]
    for name, bias in model.named_parameters():
        if name.endswith("proj.bias"):
            torch.nn.init.normal_(bias)
    before = first_layer_maxima(model, tokens, lengths)
    tau, sdpa, untracked = (
        float(before.sort().values[1:3].mean()),
        torch.nn.functional.scaled_dot_product_attention,
        model(tokens).logits,
    )
    optimizer = muonclip_for_model(model, f"qk_clip_tau={tau},lr=0")
    assert torch.equal(model(tokens).logits, untracked) and torch.nn.functional.scaled_dot_product_attention is sdpa
    model(tokens, labels=tokens).loss.backward()
    optimizer.step()
    after = first_layer_maxima(model, tokens, lengths)
    assert torch.allclose(after, before.clamp(max=tau), rtol=1e-4) and torch.equal(
        after[before < tau], before[before < tau]
    )
    assert optimizer.clipper.clipped_heads >= 2


def test_evaluation_and_other_models_do_not_feed_the_clip():
    model, tokens = build("grouped"), torch.randint(64, (2, 20))
    other, optimizer = copy.deepcopy(model), muonclip_for_model(model, qk_clip_tau=1e-3, lr=0.0)
    other(tokens)
    model.eval()(tokens)
    optimizer.step()
    assert optimizer.clipper.clipped_heads == 0 and optimizer.clipper.max_logit == -torch.inf
    optimizer.clipper.remove()
    assert model.model.layers[0].self_attn.config is model.config


def test_an_optimizer_says_so_when_a_later_one_has_taken_over_the_tracking():
    model = models.build("llama")
    first, _ = muonclip_for_model(model), muonclip_for_model(model)
    with pytest.warns(UserWarning, match="another optimizer"):
        first.step()


def test_the_masks_of_flash_attention_are_read_from_its_arguments():
    q, k = torch.randn(1, 4, 12, 8), torch.randn(1, 2, 12, 8)

    def expected(lengths):
        return oracles.logits(*(t.permute(2, 0, 1, 3)[: sum(lengths)] for t in (q, k)), lengths).amax((0, 2, 3)).float()

    for mask, options, lengths in (
        (None, {"cu_seq_lens_q": torch.tensor([0, 2, 7, 12])}, [2, 5, 5]),
        (None, {"position_ids": torch.tensor([[0, 1, 2, 0, 1, 2, 3, 4, 5, 0, 1, 2]])}, [3, 6, 3]),
        (torch.arange(12)[None] < 5, {}, [5]),
        (None, {"sliding_window": 1}, [1] * 12),
    ):
        call = AttentionCall(q, k, mask, options, causal=True, flash=True)
        assert torch.allclose(max_logits(call, -torch.inf), expected(lengths), atol=1e-5)


@pytest.mark.parametrize("kind", [kind for kind in models.FAMILIES if not kind.startswith(("qwen3", "llama4"))])
def test_the_clip_brings_each_familys_logits_to_tau(kind):
    model, largest = models.build(kind), []
    optimizer = muonclip_for_model(model, lr=0.0, qk_clip_tau=2.0)
    for _ in range(2):
        models.backward(model, 0)
        optimizer.step()
        largest.append(float(optimizer.clipper.max_logit))
    assert largest[0] > 4 and largest[1] == pytest.approx(2.0, rel=1e-4)


def test_a_weight_that_layers_share_is_scaled_once():
    model, tau = models.build("llama", num_hidden_layers=3), 2.0
    for layer in model.model.layers:
        layer.self_attn.q_proj.weight = model.model.layers[0].self_attn.q_proj.weight
    optimizer = muonclip_for_model(model, lr=0.0, qk_clip_tau=tau)
    before = (weight := model.model.layers[0].self_attn.q_proj.weight).detach().clone()
    models.backward(model, 0)
    optimizer.step()
    assert (weight / before).min().item() == pytest.approx(tau / optimizer.clipper.max_logit.item(), rel=1e-5)


def normalize_unseen(model):
    model.model.layers[0].self_attn.q_proj.register_forward_hook(lambda _, __, out: 4 * out / out.std())


def freeze_queries(model):
    model.model.layers[0].self_attn.q_proj.requires_grad_(False)


@pytest.mark.parametrize(
    ("kind", "fields", "change"),
    [
        ("lfm2", {"num_key_value_heads": 2}, None),
        ("stablelm", {"num_key_value_heads": 2, "qk_layernorm": True}, None),
        ("olmo", {"clip_qkv": 1.0}, None),
        ("bloom", {}, None),
        ("llama", {}, normalize_unseen),
        ("llama", {}, freeze_queries),
    ],
)
def test_where_scaling_would_not_work_the_clip_warns_once_and_leaves_the_weights(kind, fields, change):
    model = models.build(kind, **fields)
    before = models.whole(model.named_parameters())
    if change:
        change(model)
    with pytest.warns(UserWarning) as warned:
        optimizer = muonclip_for_model(model, lr=0.0, qk_clip_tau=0.5)
        for step in range(3):
            models.backward(model, step)
            optimizer.step()
    assert sum("QK-Clip does not clip" in str(own.message) for own in warned) == 1
    assert_close(models.whole(model.named_parameters()), before, 0)


@pytest.mark.parametrize("implementation", ["eager", "sdpa"])
def test_logits_under_the_threshold_are_not_computed_again(implementation):
    model, flops = models.build("llama", implementation), []
    optimizer = muonclip_for_model(model, lr=0.0, qk_clip_tau=30.0)
    models.backward(model, 0)  # the proof runs once
    for _ in ("tracked", "untracked"):
        with FlopCounterMode(display=False) as counter:
            models.backward(model, 1)
        flops.append(counter.get_total_flops())
        optimizer.clipper.remove()
    assert flops[0] == flops[1]


def test_groups_and_fused_weights():
    model = build("mla")
    optimizer, names = muonclip_for_model(model), {param: name for name, param in model.named_parameters()}
    adamw = {names[param] for group in optimizer.param_groups if not group["apply_muon"] for param in group["params"]}
    assert {name for name in adamw if "norm" not in name} == {
        "model.embed_tokens.weight",
        "lm_head.weight",
        "model.layers.1.mlp.gate.weight",
    }
    layer = model.model.layers[1]
    assert [part.matrix.wide_shape for part in optimizer.layouts[layer.mlp.experts.gate_up_proj].parts] == [
        (16, 32)
    ] * 8
    assert [part.matrix.rows for part in optimizer.layouts[layer.self_attn.kv_b_proj.weight].parts] == [32, 24]


def test_qk_norm_is_reported():
    with pytest.warns(UserWarning, match="would do nothing"):
        muonclip_for_model(transformers.Qwen3ForCausalLM(transformers.Qwen3Config(**SIZES, num_key_value_heads=2)))


def test_optim_args():
    parsed = parse_optim_args("qk_clip_tau=50, nesterov=true,adamw_betas=(0.8, 0.9),newton_schulz_steps=6")
    assert parsed == {"qk_clip_tau": 50.0, "nesterov": True, "adamw_betas": (0.8, 0.9), "newton_schulz_steps": 6}
    for text, message in (
        ("qk_clip_tao=1", "Did you mean 'qk_clip_tau'"),
        ("nesterov=maybe", "nesterov must be"),
        ("lr", "name=value"),
    ):
        with pytest.raises(ValueError, match=message):
            parse_optim_args(text)


def test_a_real_trainer_learns_saves_and_resumes(tmp_path):
    rows = [torch.arange(start, start + 16) % 64 for start in range(64)]

    def trainer():
        torch.manual_seed(0)
        model = build("grouped")
        arguments = transformers.TrainingArguments(
            tmp_path,
            max_steps=30,
            save_steps=15,
            logging_steps=1,
            use_cpu=True,
            report_to=[],
            disable_tqdm=True,
            gradient_checkpointing=True,
        )
        optimizer = muonclip_for_model(model, "qk_clip_tau=5,nesterov=true,lr=0.02")
        return transformers.Trainer(
            model, arguments, train_dataset=[{"input_ids": r, "labels": r} for r in rows], optimizers=(optimizer, None)
        )

    whole, resumed = trainer(), trainer()
    whole.train()
    resumed.train(str(tmp_path / "checkpoint-15"))
    losses = [entry["loss"] for entry in whole.state.log_history if "loss" in entry]
    assert losses[-1] < losses[0] / 2 and whole.optimizer.optimizer.clipper.max_logit < 8
    assert all(torch.equal(a, b) for a, b in zip(whole.model.parameters(), resumed.model.parameters(), strict=True))
