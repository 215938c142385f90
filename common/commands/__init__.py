"""The command lines of the recipes and of `lockstep`."""
