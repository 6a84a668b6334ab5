"""Recipes as people save them, and the command line on top."""

import json
import random
from argparse import ArgumentParser

import pytest

from tests.ranks import in_a_process
from yunmo_megatron import ConfigError
from yunmo_megatron.cli import main
from yunmo_megatron.config.parsing import load_yaml
from yunmo_megatron.config.recipe import built_in_recipes, load_recipe
from yunmo_megatron.planning.flags import TABLE, Review, describe_parser

CLEAN = """\
extends: tiny
engine:
  recurrent_segment_tokens: 1_048_576
patches:
  muonclip:
    qk_clip_tau: 50
megatron:
  min-lr: 3e-4
  swiglu: false
"""


@pytest.fixture
def plan(tmp_path, capsys):
    """`yunmo plan --json` for a recipe's content: the plan, or the error."""

    def run(content, flags=""):
        (tmp_path / "recipe.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
        status = main(["plan", "--json", "--device", "cpu", "--recipe", str(tmp_path / "recipe.yaml"), *flags.split()])
        out, err = capsys.readouterr()
        assert status == (2 if err else 0)
        return err or json.loads(out)

    return run


def test_a_recipe_builds_on_another_and_the_command_line_on_both(plan):
    made = plan(CLEAN)
    assert made["engine"]["recurrent_segment_tokens"] == 1 << 20 and made["reasons"]["kda-serial"] == "engine config"
    assert made["megatron"]["min-lr"] == 0.0003 and "swiglu" not in made["megatron"]
    assert made["patches"]["muonclip"]["qk_clip_tau"] == 50 and made["patches"]["muonclip"]["lr"] == 6e-3
    made = plan(CLEAN, "--min_lr=1e-5 --swiglu --set muonclip.qk-clip-tau=7 --no-patch kda-serial --lr 0.5")
    assert made["megatron"]["min-lr"] == 1e-5 and made["megatron"]["swiglu"] and "kda-serial" not in made["patches"]
    assert made["patches"]["muonclip"]["qk_clip_tau"] == 7 and made["patches"]["muonclip"]["lr"] == 0.5


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace("\n", "\r\n").encode("utf-16"),
        CLEAN.encode("utf-16-be"),
        CLEAN.replace("\n", " \t\n\n").rstrip(),
        CLEAN.replace("min-lr", "min_lr").replace("qk_clip_tau", "qk-clip-tau").replace("_segment_", "-segment-"),
        '{"extends": "tiny",\n\t"engine": {"recurrent_segment_tokens": 1048576}, "patches": {"muonclip": '
        '{"qk_clip_tau": 50}}, "megatron": {"min-lr": 3e-4, "swiglu": false}}',
    ],
    ids=["bom", "utf-16-crlf", "no-bom", "blanks", "spelling", "json"],
)
def test_files_as_people_save_them_give_the_clean_result(plan, saved):
    assert plan(saved) == plan(CLEAN)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN + "  min_lr: 1\n", "line 10: 'min_lr' is repeated; it is already set on line 8"),
        (CLEAN + "  hiden-size: 1\n", "line 10: Unknown flag --hiden-size. Did you mean '--hidden-size'"),
        (CLEAN + "  seed: 010\n", "line 10: '010' may be decimal or octal"),
        (CLEAN + "  seed: many\n", "line 10: --seed"),
        (CLEAN + "\tseed: 1\n", "Indent with spaces"),
        (CLEAN + "megatorn:\n", "line 10: unknown section 'megatorn'. Did you mean 'megatron'"),
        (CLEAN + "format: yunmo-recipe-v9\n", "this release reads the format yunmo-recipe-v1"),
        (CLEAN.replace("1_048_576", "100"), "line 3: engine.recurrent_segment_tokens must be a multiple of 64"),
        (CLEAN.replace("50", "!!python/object/apply:os.getcwd []"), "line 6: tags"),
        (CLEAN + "  tp-2d: true\n", "Add --tp-x X --tp-y Y"),
        ("extends: recipe.yaml", "cycle"),
        ("megatron: " + "[" * 5000, "limit of 16 levels"),
        ("a0: &a0 [1, 1]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(40)), "20000 values"),
        ("#" * 300_000, "limit of 256 KiB"),
        (b"megatron:\n  save: caf\xe9\n", "line 2: this is not UTF-8"),
    ],
    ids=range(15),
)
def test_a_mistake_is_named_with_its_line(plan, content, message):
    assert message in plan(content)


def test_any_json_document_reads_as_itself(tmp_path):
    rng, path = random.Random(0), tmp_path / "any.json"

    def value(depth):
        scalars = [None, True, rng.randint(-9, 10**9), rng.random() * 10 ** rng.randint(-30, 30), "3e-4", "no", "é: #"]
        if depth and rng.random() < 0.6:
            items = [value(depth - 1) for _ in range(rng.randint(0, 3))]
            return items if rng.random() < 0.5 else {f"k{index}": item for index, item in enumerate(items)}
        return rng.choice(scalars)

    for _ in range(200):
        document = {"top": value(4)}
        path.write_text(json.dumps(document, indent=rng.choice([None, 2, "\t"])))
        assert load_yaml(path) == document


def test_a_damaged_recipe_is_read_or_refused_and_never_crashes(tmp_path):
    rng, path, refused = random.Random(0), tmp_path / "damaged.yaml", 0
    for _ in range(400):
        raw = bytearray(CLEAN.encode())
        for _ in range(rng.randint(1, 4)):
            start = rng.randrange(len(raw))
            raw[start : start + rng.randint(0, 6)] = rng.choice(b'- : [ ] { } * & ! ? " % \x00 \xff 0'.split())
        path.write_bytes(raw)
        try:
            load_recipe(str(path))
        except ConfigError:
            refused += 1
    assert 100 < refused < 400


@pytest.mark.parametrize("name", built_in_recipes())
def test_each_built_in_recipe_plans_and_fits_its_gpus(name, capsys):
    assert main(["plan", "--json", "--device", "cuda", "--recipe", name]) == 0
    assert json.loads(capsys.readouterr().out)["fits"]


def flags_of_the_parser():
    from megatron.training.arguments import add_megatron_arguments

    return json.loads(json.dumps(describe_parser(add_megatron_arguments(ArgumentParser()))))


def test_the_table_of_flags_is_that_of_the_installed_parser():
    parser_columns = {
        flag: {column: value for column, value in entry.items() if column not in Review.__annotations__}
        for flag, entry in json.loads(TABLE.read_text())["flags"].items()
    }
    assert parser_columns == in_a_process(flags_of_the_parser)
