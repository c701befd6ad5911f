"""The `bcsdk` command line: a lazy click group, shared options, and the built-in commands."""
