"""The `bcsdk bench` commands. Each imports its benchmark only when it runs."""
