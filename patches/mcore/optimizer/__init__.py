"""MuonClip as one of Megatron's optimizers, and the optimizer's state in checkpoints."""
