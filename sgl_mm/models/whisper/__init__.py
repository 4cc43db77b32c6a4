"""Whisper: an encoder of 30 s windows, and a decoder that cross-attends to one."""
