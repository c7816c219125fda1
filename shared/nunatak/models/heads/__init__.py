"""The heads that sit on an encoder."""
