"""The heads of a speech recogniser, and the model that joins them to an encoder."""
