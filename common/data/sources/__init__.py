"""Opening what `--data` names, as rows in splits."""
