"""Readers, stored formats and jobs."""
