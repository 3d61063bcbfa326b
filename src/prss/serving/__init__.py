"""An OpenAI-compatible image endpoint in front of the guard."""
