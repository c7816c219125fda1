"""The searches that a transducer provides."""
