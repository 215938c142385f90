"""Functions of earlier releases that Lockstep no longer calls. `_moved.py` points to them."""
