"""Commands: the layer that wires recipes to the library."""

import os

# By default torch's threads spin for milliseconds between operations. On cores that another
# process also wants, that makes a small model twenty times slower. Read when torch is imported.
os.environ.setdefault("GOMP_SPINCOUNT", "20000")
