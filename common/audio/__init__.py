"""What the recipes for sound share."""
