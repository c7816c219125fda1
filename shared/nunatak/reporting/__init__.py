"""Sends figures, pictures and sounds to logs, TensorBoard, Weights & Biases and report.html."""
