"""Qwen2.5-VL: a windowed tower at any resolution, and a Qwen2 decoder with positions on three axes."""
