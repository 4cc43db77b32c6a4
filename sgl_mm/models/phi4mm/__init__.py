"""Phi-4-multimodal: SigLIP crops and a Conformer in front of a Phi-3 decoder, with a LoRA for each."""
