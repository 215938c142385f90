"""Reading finished or running runs, without their recipes."""
