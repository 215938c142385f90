"""Training, validation and test splits: their names, and holding data out."""

from common.data.splits.holding_out import hold_out

__all__ = ["hold_out"]
