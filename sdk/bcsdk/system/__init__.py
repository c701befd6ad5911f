"""Operating system services: files, the cache, memory, threads and the network."""
