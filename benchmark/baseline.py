"""transformers' `generate` in this process, as a script would call it."""

import io
import time
from typing import Any

import torch
import transformers
from PIL import Image

from benchmark.client import Content, Timing


class _Stopwatch:
    """A streamer. `generate` hands it the prompt first, and then each token."""

    def __init__(self) -> None:
        self._started = time.perf_counter()
        self.times: list[float] = []

    def put(self, tokens: torch.Tensor) -> None:
        self.times.append(time.perf_counter() - self._started)

    def end(self) -> None:
        pass


class TransformersTarget:
    """Serves one request at a time, in bfloat16 where the CPU has it."""

    def __init__(self, name: str) -> None:
        from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

        self._dtype = torch.bfloat16 if torch.cpu.get_capabilities().get("avx512_bf16") else torch.float32
        self._model: Any = transformers.AutoModelForImageTextToText.from_pretrained(name, dtype=self._dtype)
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        settings, _ = transformers.Idefics3Processor.get_processor_dict(name)
        images = Idefics3ImageProcessorPil.from_pretrained(name)  # the default one needs torchvision
        self._processor: Any = transformers.Idefics3Processor(
            images, tokenizer, settings["image_seq_len"], tokenizer.chat_template
        )

    def ask(self, content: Content, tokens: int) -> Timing:
        stopwatch = _Stopwatch()
        parts = [{"type": "text", "text": part} if isinstance(part, str) else {"type": "image"} for part in content]
        images = [Image.open(io.BytesIO(part.data)) for part in content if not isinstance(part, str)]
        text = self._processor.apply_chat_template([{"role": "user", "content": parts}], add_generation_prompt=True)
        inputs = self._processor(text=text, images=images or None, return_tensors="pt").to(self._dtype)
        self._model.generate(**inputs, min_new_tokens=tokens, max_new_tokens=tokens, streamer=stopwatch)
        return Timing(stopwatch.times[1:])
