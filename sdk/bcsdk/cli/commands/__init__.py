"""One module per built-in command. The module NAME defines the click command `NAME_command`."""
