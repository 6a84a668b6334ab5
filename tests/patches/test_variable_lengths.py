"""What `rotary-variable-seq` refuses before Megatron would."""

from yunmo_megatron.cli import main


def test_lengths_that_vary_in_a_pipeline_need_the_all_to_all_dispatcher(capsys):
    command = "plan --recipe tiny-moe --patch rotary-variable-seq --pipeline-model-parallel-size 2 --world-size 2"
    assert main([*command.split(), "--moe-token-dispatcher-type", "allgather"]) == 2
    assert "--moe-token-dispatcher-type alltoall" in capsys.readouterr().err
    assert main([*command.split(), "--moe-token-dispatcher-type", "alltoall"]) == 0
