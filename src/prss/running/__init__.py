"""Passes over the stock pipeline, and the runner that strings them together."""
