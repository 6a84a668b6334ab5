"""Two torchrun agents as two nodes, through the shipped launchers."""

import subprocess
import time

import pytest

from scripts import fault_drill
from scripts.drill.nodes import SCRIPTS, two_hosts, two_nodes


def test_two_nodes_get_through_a_sample_of_the_drill(tmp_path):
    """`scripts/fault_drill.py` does a hundred faults."""
    assert fault_drill.drill(tmp_path, count=3, seed=6) == []


def test_nodes_with_different_options_both_stop_and_name_the_difference(tmp_path):
    common = ["--ranks-per-node=1", "--restarts=0", "--recipe", "tiny", "--patch", "muonclip"]
    arguments = common, [*common, "--set", "muonclip.qk_clip_tau=50"]
    with two_hosts() as hosts, two_nodes(hosts, tmp_path, arguments) as nodes:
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
    done = subprocess.run([SCRIPTS / "launch_multinode.sh", *arguments.split()], capture_output=True)
    assert done.returncode == 2 and message in done.stderr.decode()


def test_arguments_keep_their_quoting():
    odd = "two  words * $HOME 'quoted'"
    command = [SCRIPTS / "launch.sh", "--ranks-per-node", "1", "--recipe", odd]
    assert f"Recipe '{odd}' is neither" in subprocess.run(command, capture_output=True, text=True).stderr
