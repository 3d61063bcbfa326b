"""The ComfyUI nodes. The pack in the repository's comfyui/ folder registers them."""
