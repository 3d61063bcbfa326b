"""What else can we try? Each file is one source of plans for a flagged image."""
