"""Sums up decision logs."""
