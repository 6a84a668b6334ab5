"""The table of families, without any training."""

import json
import math

import pytest
import torch
import transformers

from tests.hub.models import LLAMA3, MODELS, YARN, config_for, files, saved_model
from yunmo_megatron import ConfigError
from yunmo_megatron.config import ModelGeometry
from yunmo_megatron.hub.model_files import TensorFiles, read_config
from yunmo_megatron.hub.weights import export_weights, import_weights
from yunmo_megatron.model.families import FAMILIES, config_of, family_of, sections_of
from yunmo_megatron.model.geometry import Geometry
from yunmo_megatron.model.totals import count_parameters
from yunmo_megatron.planning.flags import all_values, to_namespace


def sections(name):
    return sections_of(config_for(name))


def test_each_family_has_a_model_that_is_compared_with_transformers():
    assert sorted(family.model_type for family in FAMILIES) == sorted({model_type for model_type, _ in MODELS.values()})


def test_an_unknown_family_is_refused_with_the_known_ones():
    with pytest.raises(ConfigError, match=r"type 'gpt2'.*llama, mistral"):
        family_of("gpt2")


@pytest.mark.parametrize("name", MODELS)
def test_a_models_flags_lead_back_to_its_family_and_to_the_same_flags(name):
    flags, model = sections(name)
    came_as = "qwen3_5_moe_text" if name == "qwen3.5-moe" else None  # it has Qwen3-Next's flags
    fields = config_of(all_values(flags), ModelGeometry(**model).to_dict(), (), came_as)
    assert fields["model_type"] == MODELS[name][0]
    assert sections_of(transformers.AutoConfig.for_model(**fields, pad_token_id=None)) == (flags, model)


@pytest.mark.parametrize("name", MODELS)
def test_a_flag_that_the_family_does_not_read_stops_the_export(name):
    flags, model = sections(name)
    values, family = all_values(flags | {"qk-l2-norm": True}), family_of(MODELS[name.replace("3.5-moe", "3-next")][0])
    with pytest.raises(ConfigError, match=f"{family.name}, cannot express --qk-l2-norm"):
        config_of(values, ModelGeometry(**model).to_dict(), shaping=["qk-l2-norm"])


@pytest.mark.parametrize(
    ("name", "changes", "named"),
    [
        ("llama", {"mlp_bias": False}, "mlp_bias"),
        ("llama", {"is_causal": False}, "is_causal"),
        ("qwen3-moe", {"attention_bias": True}, "attention_bias"),
        ("qwen3-moe", {"num_experts_per_tok": 1}, "norm_topk_prob"),
        ("qwen3-moe", {"output_router_logits": True}, "output_router_logits"),
        ("qwen3", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("mistral", {"layer_types": ["full_attention", "sliding_attention"]}, "layer_types"),
        ("mixtral", {"router_jitter_noise": 0.1}, "router_jitter_noise"),
        ("deepseek", {"attention_bias": True}, "attention_bias"),
        ("deepseek", {"scoring_func": "softmax"}, "scoring_func"),
        ("deepseek", {"rope_parameters": YARN | {"truncate": False}}, "truncate"),
        ("qwen3-next", {"attention_bias": True}, "attention_bias"),
        ("qwen3-next", {"shared_expert_intermediate_size": 0}, "shared_expert_intermediate_size"),
        ("qwen3.5", {"rope_parameters": LLAMA3}, "llama3"),
        ("qwen3.5", {"partial_rotary_factor": 0.2}, "partial_rotary_factor"),
        ("qwen3.5", {"layer_types": ["sliding_attention"] * 3}, "layer_types"),
        ("kimi", {"mla_use_nope": False}, "mla_use_nope"),
    ],
)
def test_a_field_that_cannot_be_honoured_is_refused_by_name(name, changes, named):
    with pytest.raises(ConfigError, match=named):
        sections_of(config_for(name, **changes))


@pytest.mark.parametrize("window", ["5,2", "5,-1"])
def test_a_window_that_does_not_end_at_the_query_stops_the_export(window):
    flags, model = sections("mistral")
    with pytest.raises(ConfigError, match=f"--window-size {window}"):
        config_of(all_values(flags | {"window-size": window}), ModelGeometry(**model).to_dict(), shaping=())


@pytest.mark.parametrize("name", ["qwen3", "deepseek"])
@pytest.mark.parametrize("mscale", [None, 0.0, 0.7])
@pytest.mark.parametrize("all_dim", [None, 0.0, 1.3])
@pytest.mark.parametrize("attention_factor", [None, 1.0, 1.5])
def test_yarns_scales_are_transformers_in_the_flags_and_in_the_export(name, mscale, all_dim, attention_factor):
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS, yarn_apply_mscale

    def scales(config):
        return ROPE_INIT_FUNCTIONS["yarn"](config)[1], yarn_apply_mscale(config.rope_parameters, 1.0)

    given = {"mscale": mscale, "mscale_all_dim": all_dim, "attention_factor": attention_factor}
    config = config_for(name, rope_parameters=YARN | {key: own for key, own in given.items() if own is not None})
    flags, model = sections_of(config)
    gains = [1 + 0.1 * all_values(flags)[flag] * math.log(8) for flag in ("mscale", "mscale-all-dim")]
    assert (gains[0] / gains[1], gains[1] ** 2) == pytest.approx(scales(config))
    fields = config_of(all_values(flags), ModelGeometry(**model).to_dict(), shaping=())
    assert scales(transformers.AutoConfig.for_model(**fields)) == pytest.approx(scales(config))


DEEPSEEK_V3 = {"model_type": "deepseek_v3", "max_position_embeddings": 163840, "rope_theta": 10000, "seq_aux": True}
DEEPSEEK_V3 |= {
    "num_nextn_predict_layers": 1,
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
    "moe_layer_freq": 1,
}
OLDER_YARN = {"type": "yarn", "factor": 40, "beta_fast": 32, "beta_slow": 1, "mscale": 1.0, "mscale_all_dim": 1.0}
OLDER_YARN |= {"original_max_position_embeddings": 4096}
KIMI_K2 = {"model_type": "kimi_k2", "num_attention_heads": 64, "num_key_value_heads": 64, "vocab_size": 163840}
KIMI_K2 |= {"n_routed_experts": 384, "first_k_dense_replace": 1, "n_group": 1, "topk_group": 1}


@pytest.mark.parametrize(
    "fields",
    [
        DEEPSEEK_V3 | {"rope_scaling": OLDER_YARN},
        DEEPSEEK_V3 | KIMI_K2 | {"rope_scaling": OLDER_YARN | {"beta_fast": 1.0}},
        {"model_type": "mixtral", "rope_theta": 1e6},
        {"model_type": "mistral"},
        {
            "model_type": "qwen3_moe",
            "num_hidden_layers": 48,
            "head_dim": 128,
            "num_experts": 128,
            "norm_topk_prob": True,
        },
    ],
    ids=lambda fields: fields["model_type"],
)
def test_a_config_of_full_size_in_the_older_spelling_gives_transformers_count_of_weights(tmp_path, fields):
    (tmp_path / "config.json").write_text(json.dumps(fields))
    config = read_config(tmp_path)
    flags, model = sections_of(config)
    with torch.device("meta"):
        expected = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
    geometry = Geometry.of(to_namespace(flags), ModelGeometry(**model))
    assert count_parameters(geometry) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("spellings", [(4,), (5,), (4, 5)])
def test_a_change_to_the_rotary_embedding_holds_however_the_file_spells_it(tmp_path, spellings):
    rope, content = YARN | {"partial_rotary_factor": 0.5}, {"model_type": "qwen3_next"}
    numbers = {name: rope[name] for name in ("rope_theta", "partial_rotary_factor")}
    older = numbers | {"rope_scaling": {name: own for name, own in rope.items() if name not in numbers}}
    content |= (older if 4 in spellings else {}) | ({"rope_parameters": rope} if 5 in spellings else {})
    (tmp_path / "config.json").write_text(json.dumps(content))
    linear = {"rope_type": "linear", "factor": 2.0}
    for changes, expected in (
        ({"rope_theta": 7e3}, rope | {"rope_theta": 7e3}),
        ({"partial_rotary_factor": 1.0}, rope | {"partial_rotary_factor": 1.0}),
        ({"rope_scaling": None}, numbers | {"rope_type": "default"}),
        ({"rope_scaling": linear}, numbers | linear),
        ({"rope_parameters": linear}, numbers | linear),
    ):
        assert read_config(tmp_path, changes).rope_parameters == expected


def test_a_change_that_would_do_nothing_is_refused_with_advice_that_works(tmp_path):
    config_for("qwen2").save_pretrained(tmp_path)
    window = {"sliding_window": 64, "use_sliding_window": True, "max_window_layers": 0}
    for changes, message in (
        ({"sliding_windw": None}, "'sliding_window'"),
        ({"sliding_window": 64}, "no effect"),
        (window, "layer_types=null"),
    ):
        with pytest.raises(ConfigError, match=message):
            read_config(tmp_path, changes)
    flags, _ = sections_of(read_config(tmp_path, window | {"layer_types": None, "head_dim": 16}))
    assert (flags["window-size"], flags["kv-channels"]) == ("63,0", 16)


def test_a_narrower_dtype_spares_the_tensors_that_need_their_precision(tmp_path):
    config = saved_model("kimi", tmp_path / "in").config
    import_weights(TensorFiles(tmp_path / "in"), config, tmp_path / "checkpoint")
    export_weights(tmp_path / "checkpoint", config, tmp_path, torch.bfloat16, 2**30)
    wide = {name.rpartition(".")[2] for name, tensor in files(tmp_path).items() if tensor.dtype != torch.bfloat16}
    assert wide == {"A_log", "dt_bias", "e_score_correction_bias"}
