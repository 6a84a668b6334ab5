"""Code that builds on Megatron's classes, by subject. Hooks import it when they first run."""
