"""`Config`, and how a run's settings come from defaults, presets, files and flags."""
