"""Checkpoint folders: their files and manifests, and where a run resumes."""
