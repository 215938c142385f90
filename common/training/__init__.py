"""The training engine. `step.py` is one update, and `loop.py` a whole run."""
