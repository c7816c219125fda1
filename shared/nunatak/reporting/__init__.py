"""Metrics, images and audio for logs, TensorBoard, Weights & Biases and report.html."""
