"""The commands of `lockstep` that belong to no recipe."""
