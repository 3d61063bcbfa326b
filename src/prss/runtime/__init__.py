"""Devices, pretrained models and progress."""
