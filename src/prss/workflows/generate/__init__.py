"""Guarded images in a folder."""
