"""Llama 3.2 Vision: a tiled tower, whose output some of a Llama's layers cross-attend to."""
