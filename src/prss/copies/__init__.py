"""Pictures in, matches out. Nothing here knows a denoiser."""
