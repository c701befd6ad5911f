"""`bcsdk compile`: a bundle as a CMake project that calls the kernels, with no Python."""
