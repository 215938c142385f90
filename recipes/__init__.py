"""The five shipped recipes. Each file is a script, and a module that can be imported."""

import common  # noqa: F401  (it serves the earlier names of these modules too)
