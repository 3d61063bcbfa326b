"""What users bring: pictures, captions, prompts and training sets."""
