"""What all kinds of data share on their way into an encoder."""
