"""MiniCPM-V 2.6 and MiniCPM-o 2.6: resampled SigLIP slices, and in the latter a Whisper encoder, before a Qwen2."""
