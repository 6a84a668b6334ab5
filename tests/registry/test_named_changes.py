"""Each change has a name, by which it reports and can be left out."""

import pytest

from yunmo_megatron import Changes, ConfigError, Patch, apply

UPSTREAM = "def first(x):\n    return x\ndef second(x):\n    return x"


@pytest.fixture
def patch():
    part, patch = Changes(), Patch("two-changes", "Changes two functions")

    @part.after("up:first")
    def double(result, settings):
        return 2 * result

    @patch.wrap("up:second", proof=False)
    def negate(original, settings, x):
        if x < 0:
            settings.mark_idle("negate", "a negative input")
            return original(x)
        settings.mark_fired("negate")
        return -original(x)

    patch.include(part)
    return patch


def test_each_reports_for_itself(module, applied, patch):
    up, handle = module("up", UPSTREAM), applied(patch)
    assert up.second(-1) == -1 and handle.report() == {"two-changes": False}
    assert handle.settings["two-changes"].idle == {"negate": "a negative input"}
    assert up.first(1) == 2 and handle.report_changes() == {"two-changes": {"double": True, "negate": False}}
    assert up.second(1) == -1 and handle.report_changes() == {"two-changes": {"double": True, "negate": True}}


def test_one_is_left_out_and_the_other_stays(module, applied, patch):
    up = module("up", UPSTREAM)
    original = up.first
    applied(patch, without=["two-changes.double"])
    assert up.first is original and up.second(1) == -1


def test_a_misspelt_one_is_refused(module, applied, patch):
    module("up", UPSTREAM)
    with pytest.raises(ConfigError, match="double"):
        applied(patch, without=["two-changes.duoble"])


def test_a_check_that_nothing_would_call_gets_a_warning(caplog):
    patch = Patch("picky", "Refuses every run.")
    patch.check(lambda run, options: ["No."])
    apply([patch], defaults=False).undo()
    assert "not checked for: picky" in caplog.text
