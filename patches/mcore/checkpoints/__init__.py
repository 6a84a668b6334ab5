"""Loading a checkpoint that the other kind of layers, or another library's optimizer, has written."""
