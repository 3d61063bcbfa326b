"""Trains the testbed: `python -m prss.testbed.recipe`."""
