"""Text-only Llama models, such as SmolLM2."""
