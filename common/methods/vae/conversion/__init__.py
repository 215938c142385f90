"""From a trained model to converted sound."""
