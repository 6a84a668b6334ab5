"""What a run stands on: the CPU in place of a GPU, optional libraries, and kernel presets."""
