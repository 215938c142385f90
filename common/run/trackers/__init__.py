"""Copies of a run's metrics in W&B, TensorBoard and MLflow."""
