"""SmolVLM and Idefics3: SigLIP tiles, a pixel-shuffle connector and a Llama decoder."""
