"""Text-only models: Llama, Granite, Qwen2 and Phi-3."""
