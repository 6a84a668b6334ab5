"""Random training runs, each held against one unbroken, plain rank. `python -m scripts.sampler --help` says more."""
