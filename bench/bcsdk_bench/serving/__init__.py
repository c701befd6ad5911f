"""`bcsdk bench serve`: the server's overhead, and its behavior under load."""
