"""The package version, in its own module so that nothing has to import the package root."""

__version__ = "0.1.0"
