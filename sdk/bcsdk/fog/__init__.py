"""The node's side of split inference. It is imported only when a server URL is given."""
