"""Reading what earlier releases stored. Format 1 is that of version 0.1.0."""
