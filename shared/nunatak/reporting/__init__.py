"""Where figures, pictures and sounds go: logs, TensorBoard, W&B and report.html."""
