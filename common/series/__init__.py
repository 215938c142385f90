"""Time series: reading them, augmenting them, and encoding them."""
