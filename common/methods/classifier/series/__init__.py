"""Reading, augmenting and encoding time series."""
