"""Scaling out with Ray: batch inference on Ray Data, and the server as Ray Serve replicas."""
