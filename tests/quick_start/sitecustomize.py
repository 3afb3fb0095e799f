"""For the tests' processes, where collecting through torch and MLflow takes seconds in each."""

import atexit
import gc

gc.set_threshold(50_000, 20, 20)
atexit.register(gc.freeze)
