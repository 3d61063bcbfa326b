"""LoRA files as trainers write them, loaded whole or refused."""
