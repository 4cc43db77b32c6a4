"""Ultravox: a Whisper encoder and a projector in front of a Llama decoder."""
