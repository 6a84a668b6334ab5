"""The table of families, without any training."""

import pytest
import torch
import transformers

from tests.hub.test_conversion import MODELS, SIZES, files, saved_model
from yunmo_megatron import ConfigError
from yunmo_megatron.config import ModelGeometry
from yunmo_megatron.hub.model_files import TensorFiles
from yunmo_megatron.hub.weights import export_weights, import_weights
from yunmo_megatron.model.families import FAMILIES, config_of, family_of, sections_of
from yunmo_megatron.planning.flags import all_values


def sections(name):
    model_type, fields = MODELS[name]
    return sections_of(transformers.AutoConfig.for_model(model_type, **SIZES | fields))


def test_each_family_has_a_model_that_is_compared_with_transformers():
    assert sorted(family.model_type for family in FAMILIES) == sorted({model_type for model_type, _ in MODELS.values()})


def test_an_unknown_family_is_refused_with_the_known_ones():
    with pytest.raises(ConfigError, match=r"type 'gpt2'.*llama, qwen2"):
        family_of("gpt2")


@pytest.mark.parametrize("name", MODELS)
def test_a_models_flags_lead_back_to_its_family_and_to_the_same_flags(name):
    flags, model = sections(name)
    fields = config_of(all_values(flags), ModelGeometry(**model).to_dict(), shaping=())
    assert fields["model_type"] == MODELS[name][0]
    assert sections_of(transformers.AutoConfig.for_model(**fields, pad_token_id=None)) == (flags, model)


@pytest.mark.parametrize("name", MODELS)
def test_a_flag_that_the_family_does_not_read_stops_the_export(name):
    flags, model = sections(name)
    values = all_values(flags | {"attention-output-gate": True})
    with pytest.raises(ConfigError, match=f"{family_of(MODELS[name][0]).name}, cannot express --attention-output-gate"):
        config_of(values, ModelGeometry(**model).to_dict(), shaping=["attention-output-gate"])


def test_a_narrower_dtype_spares_the_tensors_that_need_their_precision(tmp_path):
    config = saved_model("kimi", tmp_path / "in").config
    import_weights(TensorFiles(tmp_path / "in"), config, tmp_path / "checkpoint")
    export_weights(tmp_path / "checkpoint", config, tmp_path, torch.bfloat16, 2**30)
    wide = {name.rpartition(".")[2] for name, tensor in files(tmp_path).items() if tensor.dtype != torch.bfloat16}
    assert wide == {"A_log", "dt_bias", "e_score_correction_bias"}
