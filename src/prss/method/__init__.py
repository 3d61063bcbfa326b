"""The mathematics and the methods. Nothing here knows about diffusers."""
