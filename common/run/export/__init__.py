"""What a run leaves for inference: `model/`, its card, and ONNX graphs."""
