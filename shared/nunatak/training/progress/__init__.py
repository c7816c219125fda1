"""Training logs: the monitor, its sinks and the profiler."""
