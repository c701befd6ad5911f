"""Assembly, verification and writing of bundles."""
