"""Adapters for third-party decoders. All use of their private interfaces is here."""
