"""Import models that were trained outside bcsdk into a bundle, for `bcsdk export`."""
