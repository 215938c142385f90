"""The `lockstep` command, and each of its commands that is not a recipe's."""
