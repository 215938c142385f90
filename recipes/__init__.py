"""The five shipped recipes. Each file is a script, and a module that can be imported."""
