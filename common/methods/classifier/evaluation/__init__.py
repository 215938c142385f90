"""A classifier's metrics, and the pictures and tables that explain them."""
