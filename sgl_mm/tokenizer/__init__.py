"""The tokenizer process: prompts and media in, text out."""
