"""The one training loop, with its checkpoints, schedules and metrics."""
