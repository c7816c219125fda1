"""What every command stands on: ranks, devices, precision, checkpoints and users' code."""
