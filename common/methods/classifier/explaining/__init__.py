"""What in an input has decided a prediction."""
