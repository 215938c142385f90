"""The model on log-mels, AdaIN-VC, and its training examples."""
