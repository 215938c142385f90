"""Reading tables of any format, and the labels and numbers in them."""
