"""How each program runs a model."""
