import dataclasses

import pytest

from yunmo_megatron import TRAINING_ENGINE_CONFIG_FIELDS, TrainingEngineConfig

DEFAULTS = {
    "feed_forward_chunk_tokens": 0,
    "feed_forward_serial_backward": False,
    "recurrent_segment_tokens": 0,
    "recurrent_packed_documents": False,
    "recurrent_official_forward_serial_backward": False,
    "activation_checkpointing": True,
    "activation_checkpoint_mode": "non_reentrant",
    "cross_entropy_backend": "liger",
}


def test_the_fields_are_fixed_frozen_and_round_trip():
    assert tuple(DEFAULTS) == TRAINING_ENGINE_CONFIG_FIELDS and TrainingEngineConfig().to_dict() == DEFAULTS
    config = TrainingEngineConfig(8, True, 128, True, True, False, "non_reentrant", "pytorch")
    assert TrainingEngineConfig.from_dict(config.to_dict()) == config
    with pytest.raises(dataclasses.FrozenInstanceError):
        config.recurrent_segment_tokens = 64


@pytest.mark.parametrize(
    ("field", "value", "error"),
    [
        ("feed_forward_chunk_tokens", -1, ValueError),
        ("feed_forward_chunk_tokens", True, TypeError),
        ("feed_forward_serial_backward", True, ValueError),
        ("recurrent_segment_tokens", -64, ValueError),
        ("recurrent_segment_tokens", 100, ValueError),
        ("recurrent_segment_tokens", 64.0, TypeError),
        ("recurrent_packed_documents", True, ValueError),
        ("recurrent_official_forward_serial_backward", True, ValueError),
        ("activation_checkpointing", 1, TypeError),
        ("activation_checkpoint_mode", "reentrant", ValueError),
        ("cross_entropy_backend", "apex", ValueError),
    ],
)
def test_each_rule_names_its_field(field, value, error):
    with pytest.raises(error, match=field):
        TrainingEngineConfig(**{field: value})


def test_from_dict_takes_exactly_the_fields():
    with pytest.raises(TypeError, match="mapping"):
        TrainingEngineConfig.from_dict(list(DEFAULTS.items()))
    with pytest.raises(ValueError, match=r"missing=\['feed_forward_chunk_tokens'\], extra=\['other'\]"):
        TrainingEngineConfig.from_dict(dict(list(DEFAULTS.items())[1:]) | {"other": 1})
