"""What the recipes for images share."""
