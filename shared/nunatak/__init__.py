"""Speech-recognition recipes in the style of icefall, on one library."""

__version__ = "0.1.0"
