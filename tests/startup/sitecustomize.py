"""Python runs this first in each process that a test starts.

The tests start hundreds, and each would spend a second or more sweeping the libraries' objects for
cycles: again and again while it imports them, and once more when it exits.
"""

import atexit
import gc

gc.set_threshold(200_000)
atexit.register(gc.freeze)
