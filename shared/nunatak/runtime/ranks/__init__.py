"""Launching ranks, communication between them, and failure detection."""
