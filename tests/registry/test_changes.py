"""Each kind of change, and what happens when its target drifts."""

import random
import sys
import traceback

import pytest
import torch

from yunmo_megatron import DriftError, Patch, PatchError

UPSTREAM = """
    def scale(x, factor=2):
        return x * factor

    class Layer:
        def __init__(self, width):
            self.width = width
        def forward(self, x):
            return x + 1
        @staticmethod
        def static(x):
            return x
        @classmethod
        def make(cls, width):
            return cls(width)
"""


def adding(name, target, amount=100, **declaration):
    patch = Patch(name, "Adds", **declaration)
    patch.wrap(target)(lambda original, settings, *args, **kwargs: original(*args, **kwargs) + amount)
    return patch


def test_wrap_before_after_replace_and_assign(module, applied):
    up, patch = module("up", UPSTREAM + "    LIMIT = 3"), Patch("all-kinds", "Each kind")
    before = dict(vars(up)), dict(vars(up.Layer))
    patch.wrap("up:Layer.static")(lambda original, settings, x: -original(x))
    patch.before("up:Layer.make", "width")(lambda arguments, settings: arguments.update(width=arguments["width"] * 2))
    patch.after("up:Layer.__init__")(lambda layer, settings: setattr(layer, "seen", layer.width))
    patch.after("up:Layer.forward")(lambda result, settings: result * 10)
    patch.replace("up:scale")(lambda settings, x, factor=2: x**factor)
    patch.assign("up:LIMIT")(lambda value, settings: value + 1)
    handle = applied(patch)
    layer = up.Layer.make(4)
    assert (layer.seen, layer.forward(1), layer.static(5), up.scale(3), up.LIMIT) == (8, 20, -5, 9, 4)
    handle.undo()
    for namespace, earlier in zip((vars(up), vars(up.Layer)), before, strict=True):
        assert namespace.keys() == earlier.keys() and all(namespace[name] is earlier[name] for name in earlier)


def test_a_new_parameter_passes_through_a_wrapper_and_stops_a_replacement(module, applied):
    up = module("up", "def scale(x, factor=2, offset=0):\n    return x * factor + offset")
    wrapping, replacing = Patch("wrapping", "Wraps"), Patch("replacing", "Replaces")
    wrapping.wrap("up:scale")(lambda original, settings, x, *args, **kwargs: original(-x, *args, **kwargs))
    replacing.replace("up:scale")(lambda settings, x, factor=2: 0)
    with pytest.raises(DriftError, match=r"\(x, factor=2, offset=0\).*\(x, factor=2\)"):
        applied(replacing)
    applied(wrapping)
    assert up.scale(3, offset=1) == -5


@pytest.mark.parametrize(
    ("declare", "message"),
    [
        (lambda p: p.after("up:scael")(print), "'scael' does not exist. Did you mean 'scale'"),
        (lambda p: p.after("no_such_module:f")(print), "cannot be imported"),
        (lambda p: p.before("up:scale", "y")(print), "no parameter 'y'"),
        (lambda p: p.wrap("up:scale")(lambda original, settings, factor, *a, **k: 0), "was written for"),
        (lambda p: p.after("up:Child.forward")(print), "inherited"),
        (lambda p: p.uses("up:Layer.backward"), "does not exist"),
        (lambda p: p.rewrite("up:scale", "x * 3", becomes="0"), "matches 0 times"),
        (lambda p: p.rewrite("up:twice", "x += 1", becomes="pass"), "matches 2 times"),
        (lambda p: p.rewrite("up:scale", "x * factor", becomes="x * gone"), "'gone'"),
        (lambda p: p.rewrite("up:scale", "if x:", becomes="0"), "neither whole statements nor an expression"),
        (lambda p: p.alias("old_name", "no_such_module"), "cannot be imported"),
        (lambda p: setattr(p, "supports", {"torch": "<1"}), "supports torch<1"),
        (lambda p: setattr(p, "supports", {"no-such-package": ">1"}), "not installed"),
    ],
)
def test_drift_in_one_patch_leaves_every_patch_unapplied(module, applied, declare, message):
    up = module("up", UPSTREAM + "    class Child(Layer): pass\n    def twice(x):\n        x += 1\n        x += 1")
    sound, drifted = adding("sound", "up:Layer.forward", order=1), Patch("drifted", "Has drifted")
    declare(drifted)
    forward, code = up.Layer.forward, up.scale.__code__
    with pytest.raises(DriftError, match=message):
        applied(sound, drifted)
    assert up.Layer.forward is forward and up.scale.__code__ is code and not hasattr(up, "scael")


def test_a_set_up_that_fails_takes_everything_back(module, applied):
    up, events = module("up", UPSTREAM), []
    first, second, original = adding("first", "up:scale", order=1), Patch("second", "Fails"), up.scale

    @first.setup
    def begin(settings):
        try:
            yield
        finally:
            events.append("taken back")

    @second.setup
    def fail(settings):
        raise OSError("no luck")
        yield

    with pytest.raises(OSError, match="no luck"):
        applied(first, second)
    assert up.scale is original and events == ["taken back"]


def test_names_bound_by_from_import_follow_in_either_order(module, applied):
    up, early = module("up", UPSTREAM), module("early", "from up import scale, scale as other")
    original, handle = up.scale, applied(adding("adds", "up:scale"))
    late = module("late", "from up import scale")
    assert early.scale(1) == early.other(1) == late.scale(1) == 102
    handle.undo()
    assert up.scale is early.scale is early.other is late.scale is original


def test_a_stand_in_keeps_its_own_names_after_undo(module, applied):
    up, patch = module("up", UPSTREAM + "    def other(x): pass"), Patch("stands-in", "Assigns")
    mine, user = module("mine", "def one(x): return 1\nclass Own: pass"), module("user", "from up import *")
    before = [dict(vars(own)) for own in (up, mine, user)]
    for target, value in (("scale", mine.one), ("other", mine.one), ("Layer", mine.Own)):
        patch.assign(f"up:{target}")(lambda _, settings, value=value: value)
    with applied(patch) as handle:
        assert handle.report() == {"stands-in": True}
        assert user.scale(5) == user.other(5) == 1 and user.Layer is mine.Own
    assert [vars(own) for own in (up, mine, user)] == before


def test_any_order_of_applying_and_undoing_gives_the_declared_order(module, applied):
    up, rng = module("up", "def trail():\n    return ''"), random.Random(0)
    original, patches = up.trail, [adding(name, "up:trail", name, order=5 - ord(name) // 99) for name in "abcd"]
    held = []
    for _ in range(60):
        if held and rng.random() < 0.5:
            held.pop(rng.randrange(len(held))).undo()
        else:
            held.append(applied(*rng.sample(patches, rng.randint(1, 3))))  # some of them for the second time
        on = {name for handle in held for name in handle.report()}
        assert up.trail() == "".join(name for name in "cdab" if name in on)
        assert (up.trail is original) == (not on)


def test_a_replacement_does_not_silently_discard_another_change(module, applied):
    module("up", UPSTREAM)
    first, second = Patch("first", "Replaces"), Patch("second", "Rewrites")
    first.replace("up:scale")(lambda settings, x, factor=2: 0)
    second.rewrite("up:scale", "x * factor", becomes="x")
    with pytest.raises(DriftError, match="would discard"):
        applied(first, second)


REWRITTEN = """\
import functools

def doubled(function):
    @functools.wraps(function)
    def inner(*args):
        return 2 * function(*args)
    return inner

class Base:
    def value(self, x):
        return x

class Child(Base):
    __hidden = 1

    @doubled
    def value(self, x):
        y = super().value(x)   +   self.__hidden  # spacing and comments do not matter
        return 1 / (y - 9)

def make(offset):
    def shifted(x):
        return x + offset
    return shifted

shifted = make(5)
"""


def test_a_rewrite_keeps_decorators_super_closures_and_true_lines(module, applied):
    up, patch = module("up", REWRITTEN), Patch("edits", "Rewrites")
    patch.rewrite("up:shifted", "x + offset", becomes="x - offset")

    @patch.rewrite("up:Child.value", "y = super().value(x) + self.__hidden", after="y = tripled(y)")
    def tripled(settings, y):
        return 3 * y

    names, kept = set(vars(up)), up.shifted
    handle = applied(patch)
    assert kept(1) == -4 and up.Child().value(3) == 2 / 3 and handle.report() == {"edits": True}
    with pytest.raises(ZeroDivisionError) as raised:
        up.Child().value(2)
    assert traceback.extract_tb(raised.tb)[-1].line == "return 1 / (y - 9)"
    handle.undo()
    assert kept(1) == 6 and up.Child().value(3) == -0.4 and set(vars(up)) == names


def test_an_alias_revives_a_guarded_import_and_goes_again(module, applied):
    module("new_home", "def tool():\n    return 7")
    guarded = "HAVE = True\ntry:\n    from old_home import tool\nexcept ImportError:\n    tool, HAVE = None, False"
    user, patch = module("user", guarded), Patch("moved", "Aliases")
    patch.alias("old_home", "new_home", importers=["user"])
    handle = applied(patch)
    assert user.HAVE and user.tool() == 7
    handle.undo()
    assert (user.HAVE, user.tool) == (False, None) and "old_home" not in sys.modules


def test_a_patch_that_nothing_reaches_has_not_fired(module, applied):
    up = module("up", UPSTREAM + "    class Around(Layer):\n        def forward(self, x): return x")
    handle = applied(adding("adds", "up:Layer.forward"))
    assert up.Around(1).forward(1) == 1 and handle.report() == {"adds": False}
    assert up.Layer(1).forward(1) == 102 and handle.report() == {"adds": True}


def test_a_patch_after_the_model_was_built_is_refused(module, applied):
    up, patch = module("up", UPSTREAM), adding("late", "up:Layer.forward", precedes="up:Layer")
    layer = up.Layer(1)
    with pytest.raises(PatchError, match="too late: a Layer has already been built"):
        applied(patch)
    assert layer.forward(1) == 2


def test_counting_neither_breaks_the_graph_nor_recompiles(module, applied):
    up, patch, graphs = module("up", UPSTREAM), adding("adds", "up:scale"), []
    patch.rewrite("up:scale", "x * factor", becomes="x * factor * 3")
    handle = applied(patch)
    compiled = torch.compile(lambda x: up.scale(x), fullgraph=True, backend=lambda g, _: graphs.append(g) or g.forward)
    assert [compiled(torch.ones(())).item() for _ in range(3)] == [106] * 3
    assert len(graphs) == 1 and handle.report() == {"adds": True}
