"""Two torchrun agents as two nodes, through the shipped launchers."""

import subprocess
import time

import pytest

from scripts import fault_drill
from tests.runs import yunmo


def test_two_nodes_that_are_killed_three_times_end_as_one_unbroken_node_does(tmp_path):
    """A rank during a save, a whole node, and a rank within a step. `scripts/fault_drill.py` does twenty."""
    assert yunmo(" ".join(["train", *fault_drill.arguments_for(tmp_path / "unbroken", 3)]), 2)[0] == [0, 0]
    fault_drill.run_with_kills(tmp_path / "broken", kills=3, seed=0)
    assert fault_drill.differences(tmp_path / "unbroken", tmp_path / "broken") == []


def test_nodes_with_different_options_both_stop_and_name_the_difference(tmp_path):
    common = ["--recipe", "tiny", "--patch", "muonclip"]
    with fault_drill.two_nodes(tmp_path, [common, [*common, "--set", "muonclip.qk_clip_tau=50"]], 0) as nodes:
        began = time.monotonic()
        assert all(node.agent.wait(120) for node in nodes)
    print(f"Both had stopped {time.monotonic() - began:.0f} s after their launch.")
    assert all("patches.muonclip.qk_clip_tau: " in node.log.read_text() for node in nodes)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--rendezvous a:1 --recipe tiny", "--nodes must"),
        ("--nodes=2 --rendezvous a", "HOST:PORT"),
        ("--nodes", "--nodes needs a value"),
    ],
)
def test_a_launcher_names_what_is_missing(arguments, message):
    done = subprocess.run([fault_drill.SCRIPTS / "launch_multinode.sh", *arguments.split()], capture_output=True)
    assert done.returncode == 2 and message in done.stderr.decode()


def test_arguments_keep_their_quoting():
    odd = "two  words * $HOME 'quoted'"
    command = [fault_drill.SCRIPTS / "launch.sh", "--ranks-per-node", "1", "--recipe", odd]
    assert f"Recipe '{odd}' is neither" in subprocess.run(command, capture_output=True, text=True).stderr
