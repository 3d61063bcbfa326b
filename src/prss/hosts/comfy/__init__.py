"""ComfyUI as the loop's host. It is imported at run time, inside a running ComfyUI."""
