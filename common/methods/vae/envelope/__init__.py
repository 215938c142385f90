"""The model on a pretrained encoder's features, and its training examples."""
