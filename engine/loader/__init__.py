"""`build_paged` and the model that it returns: the only place that wires the parts together."""
