"""One reader for prompt files and one for image sets."""
