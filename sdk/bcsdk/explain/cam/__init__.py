"""Class activation maps (CAM), computed from ONNX graphs without a backward pass."""
