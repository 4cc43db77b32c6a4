"""What the tokenizer and scheduler processes say to each other."""
