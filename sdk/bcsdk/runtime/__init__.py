"""In-process inference: the `Model` facade, its executor, the pipeline and the sessions."""
