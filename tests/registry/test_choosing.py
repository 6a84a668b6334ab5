"""From a request to the patches that are on, and their settings."""

import random
from contextlib import suppress

import pytest

from yunmo_megatron import ConfigError, Option, Patch, PatchError
from yunmo_megatron.registry import Catalog, Request, resolve

CATALOG = Catalog.installed()
DEFAULTS = {"compat", "attention-init", "fused-loss", "activation-checkpointing"}


def choose(device="cuda", **request):
    return resolve(Request(**request), CATALOG, lambda: device)


def test_the_defaults_follow_the_device():
    assert set(choose().reasons) == DEFAULTS | {"fused-ops", "kernel-presets"}
    assert set(choose("cpu", allowed=["cpu"]).reasons) == set(choose(named=["cpu"]).reasons) == DEFAULTS | {"cpu"}


def test_a_name_sets_the_engine_and_the_engine_names_a_patch():
    named, implied = choose(named=["kda_serial"]), choose(engine={"recurrent_segment_tokens": 8192})
    assert named.engine == implied.engine and named.engine.recurrent_official_forward_serial_backward
    assert (named.reasons["kda-serial"], implied.reasons["kda-serial"]) == ("named", "engine config")
    assert not choose(excluded=["activation-checkpointing"]).engine.activation_checkpointing


@pytest.mark.parametrize(
    ("wish", "message"),
    [
        ({"named": ["ulyses"]}, "Did you mean 'ulysses'"),
        ({"named": ["muonclip"], "options": {"muonclip": {"qk_tau": 5}}}, "Did you mean 'qk_clip_tau'"),
        ({"named": ["muonclip"], "options": {"muonclip": {"nesterov": 1}}}, "must be true or false"),
        ({"named": ["muonclip"], "options": {"muonclip": {"momentum": 1}}}, "must be below 1"),
        ({"named": ["ulysses"], "options": {"ulysses": {"algo": "hybrid"}}}, "cannot be 'hybrid'"),
        ({"options": {"muonclip": {"lr": 0.1}}}, "Add --patch muonclip"),
        ({"named": ["ulysses"], "excluded": ["attention-init"]}, "requires 'attention-init'"),
        ({"named": ["ulysses"], "excluded": ["ulysses"]}, "both on and off"),
        ({"named": ["kda-serial"], "engine": {"recurrent_segment_tokens": 0}}, "cannot work with"),
        ({"named": ["kda-serial"], "engine": {"recurrent_packed_documents": False}}, "cannot work with"),
        ({"named": ["cpu", "fused-ops"]}, "needs a GPU"),
        ({"excluded": ["attention-init"], "model": {"mla_rotary": False}}, "needs the patch 'attention-init'"),
    ],
)
def test_a_wish_that_cannot_be_met_is_refused(wish, message):
    with pytest.raises(ConfigError, match=message):
        choose(**wish)


def test_any_request_is_refused_or_met_in_full():
    rng, names, met = random.Random(0), list(CATALOG.patches), 0
    for _ in range(400):
        named, excluded = rng.sample(names, rng.randint(0, 4)), rng.sample(names, rng.randint(0, 2))
        with suppress(ConfigError):
            chosen = choose(named=named, excluded=excluded)
            assert set(named) <= set(chosen.reasons) and not set(excluded) & set(chosen.reasons)
            assert all(needed in chosen for patch in chosen.patches for needed in patch.requires)
            assert all(p.enabled_by(chosen.engine) == (p.name in chosen) for p in CATALOG if p.enabled_by)
            assert choose(named=named[::-1], excluded=excluded).patches == chosen.patches
            met += 1
    assert met > 100


def test_conflicts_and_other_settings_are_refused_also_in_a_later_call(applied):
    first, second = Patch("first", "One", options={"size": Option(1)}), Patch("second", "Two", conflicts=["first"])
    with pytest.raises(ConfigError, match="conflicts with 'first'"):
        applied(first, second)
    applied(first)
    with pytest.raises(PatchError, match="conflicts with 'first'"):
        applied(second)
    with pytest.raises(PatchError, match="already applied with other settings"):
        applied(first, options={"first": {"size": 2}})
