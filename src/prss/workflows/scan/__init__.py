"""Ranks prompts without making images."""
