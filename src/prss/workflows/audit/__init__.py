"""Finds out which of its training images a model reproduces."""
