"""Loading a checkpoint that another layout, the other kind of layers, or another library's optimizer has written."""
