"""Dropout in a hybrid under sequence parallelism."""

import re

import torch

from tests.compare import assert_close
from tests.patches.test_engine import ALL, HYBRID, PLAIN
from tests.runs import SMALL, TP, gradients

FLAGS = f"{HYBRID} {SMALL} {TP} 2 --sequence-parallel --hidden-dropout 0.1"


def show_a_draw_in_each_mlp():
    def show(module, inputs):
        if type(module).__name__ == "MLPLayer":
            print(f"drew {torch.rand(()):.9f}", flush=True)

    torch.nn.modules.module.register_module_forward_pre_hook(show)


def test_each_rank_draws_its_own_masks(start):
    for flags, sharing in (("", 1), ("--no-patch compat.own_dropout_masks", 2)):
        run, _ = gradients(f"{FLAGS} {PLAIN} {flags}", start(HYBRID), 2, prepare=show_a_draw_in_each_mlp)
        draws = re.findall(r"drew \S+", run.log)
        assert len(draws) == sharing * len(set(draws)) > 0


def test_a_recompute_draws_them_again(start):
    assert_close(*(gradients(f"{FLAGS} {flags}", start(HYBRID), 2)[1] for flags in (ALL, PLAIN)), 1e-5)
