"""An index of pictures, and the search in it."""
