"""`yunmo plan`, and the choice of a layout."""

import json
import random
import re

import pytest

from tests.runs import tensors
from yunmo_megatron.cli import main


@pytest.fixture
def plan(capsys):
    def run(flags):
        status = main(["plan", "--json", "--device", "cuda", *flags.split()])
        out, err = capsys.readouterr()
        return err if status else json.loads(out)

    return run


def test_the_nearest_layout_that_a_refusal_names_works(plan):
    rng, advised = random.Random(0), 0
    for _ in range(60):
        sizes = (f"--{kind}-parallel-size {rng.choice([1, 2, 3, 4, 8])}" for kind in ("tensor-model", "context"))
        command = f"--recipe {rng.choice(['tiny', 'tiny-dense', 'hybrid-1b'])} --patch ulysses {' '.join(sizes)}"
        command += f" --world-size {rng.choice([2, 4, 8, 16, 32])} --global-batch-size 64"
        if isinstance(answer := plan(command), str):
            ways = re.findall(r"(?:works with|ranks? is) (--.*?)\.(?: |$)", answer.strip())
            assert ways and all(isinstance(plan(f"{command} {way}"), dict) for way in ways), answer
            advised += 1
    assert 10 < advised < 60


@pytest.mark.parametrize("recipe", ["tiny", "tiny-dense", "tiny-moe"])
def test_the_count_of_parameters_is_the_checkpoints(plan, start, recipe):
    stored = tensors(start(f"--recipe {recipe}"), "optimizer.state.exp_avg.")
    assert plan(f"--recipe {recipe}")["parameters"] == pytest.approx(sum(t.numel() for t in stored.values()), rel=0.02)


def test_settings_that_it_offers_make_a_run_fit(plan):
    command = "--recipe hybrid-1b --seq-length 1048576 --dataloader-inter-document-masking"
    answer = plan(command)
    assert not answer["fits"] and plan(f"{command} {' '.join(own['add'] for own in answer['remedies'])}")["fits"]


def test_it_offers_to_recompute_what_later_stages_keep(plan):
    command = "--recipe kimi-linear-48b --world-size 32 --set activation-checkpointing.keep_more_per_stage=8"
    answer = plan(command := f"{command} --set activation-checkpointing.keep_layers=0 --seq-length 65536")
    words = " ".join(own["add"] for own in answer["remedies"])
    assert not answer["fits"] and "keep_more_per_stage=0" in words and plan(f"{command} {words}")["fits"]


def test_kimi_linear_from_64_to_1024_gpus(plan):
    plans = [plan(f"--recipe kimi-linear-48b --world-size {world}") for world in (64, 256, 1024)]
    assert [own["layout"]["data"] for own in plans] == [8, 32, 128] and 48e9 < plans[0]["parameters"] < 50e9
    memory, sent = zip(*((own["memory"]["device_gib"], own["sent_gib_per_step"]) for own in plans), strict=True)
    assert 79 > memory[0] > memory[1] > memory[2] and sent[0]["expert"] == pytest.approx(16 * sent[2]["expert"])
