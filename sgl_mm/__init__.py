"""A serving runtime for multimodal language models. docs/architecture.md is the map."""

__version__ = "0.1.0"
