"""What a model is, without building it: its kinds of layer, its geometry, and the mesh of ranks."""
