"""Is this a copy? Each file is one way to ask, on tensors and the core's types alone."""
