"""What the recipes that give embeddings share: their data, predictor, commands and index."""
