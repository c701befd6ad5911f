"""Conversion of ONNX graphs to INT8 and FP16."""
