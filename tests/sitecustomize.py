"""Spare the tests' child processes most garbage collection, a third of a short one's time.

Python imports this file at start-up, because `processes.environment` puts its folder on the path.
Importing torch and a host makes about a million objects, and each full collection visits them all.
"""

import atexit
import gc

gc.set_threshold(100_000)
atexit.register(gc.freeze)  # the collections of Python's shutdown then have nothing to visit
