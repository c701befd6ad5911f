"""`bcsdk listen`: a DICOM receiver, a crash-safe spool, and the worker that empties it."""
