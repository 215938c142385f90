"""A ridge head on fixed features, solved in closed form."""
