"""Inference engines for ONNX graphs. Each is a module that implements `base.Engine`."""
