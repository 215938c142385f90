"""`lockstep serve`: a page and an HTTP API for a trained model."""
