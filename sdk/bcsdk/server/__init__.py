"""`bcsdk serve`: an ASGI application that serves bundles with the Open Inference Protocol."""
