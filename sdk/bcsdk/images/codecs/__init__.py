"""Decoders for file formats other than DICOM, and for the codestreams inside DICOM."""
