"""Voice conversion by a VAE with adaptive instance norm."""
