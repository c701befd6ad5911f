"""The work behind the commands that run to completion: inference jobs and bundle operations."""
