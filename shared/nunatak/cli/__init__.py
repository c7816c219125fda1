"""Commands: the layer that wires recipes to the library."""
