"""Models that are kept elsewhere: on the Hub, or in W&B."""
