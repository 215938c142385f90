"""Parts of networks that know no kind of data."""
