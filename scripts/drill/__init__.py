"""The parts of `scripts/fault_drill.py`."""
