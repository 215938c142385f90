"""What one recipe alone uses, in a folder of that recipe's name."""
