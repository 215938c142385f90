"""Finding labels and splits in a data set's folders, tables and file names."""
