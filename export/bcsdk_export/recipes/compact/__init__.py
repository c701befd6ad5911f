"""The recipes of the shipped image models: small networks, fine-tuned end to end."""
