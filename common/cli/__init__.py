"""A recipe's command line: its flags, its launch, `inspect` and `find-lr`."""
