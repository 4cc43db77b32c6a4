"""A timing client for any OpenAI-compatible server, and inputs that no cache has seen."""

import base64
import io
import json
import time
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Protocol

import httpx2
import numpy as np
from PIL import Image

NOUNS = ("window", "bicycle", "letter", "island", "kitchen", "ladder", "forest", "candle", "station", "basket")


@dataclass(frozen=True)
class Picture:
    data: bytes

    @classmethod
    def of(cls, pixels: np.ndarray, kind: str) -> "Picture":
        Image.fromarray(pixels).save(file := io.BytesIO(), kind)
        return cls(file.getvalue())


Content = list[str | Picture]


@dataclass(frozen=True)
class Timing:
    arrivals: list[float]  # of text, in seconds since the request was sent

    @property
    def first(self) -> float:
        return self.arrivals[0]

    @property
    def longest_pause(self) -> float:
        return max(later - earlier for earlier, later in pairwise(self.arrivals))


class Target(Protocol):
    def ask(self, content: Content, tokens: int) -> Timing:
        """Generate exactly so many tokens, greedily."""


class Inputs:
    def __init__(self, seed: int | None) -> None:
        self._random = np.random.default_rng(seed)

    def question(self) -> str:
        return f"What do you know of the {' '.join(self._random.choice(NOUNS, 12))}?"

    def pixels(self) -> np.ndarray:
        """1024x768, with no two tiles alike."""
        coarse = Image.fromarray(self._random.integers(0, 256, (48, 64, 3), np.uint8))
        return np.array(coarse.resize((1024, 768), Image.Resampling.LANCZOS))

    def photo(self) -> Picture:
        return Picture.of(self.pixels(), "JPEG")


class HttpTarget:
    def __init__(self, url: str, api_key: str | None = None) -> None:
        headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        base = url.rstrip("/").removesuffix("/v1")
        self._http = httpx2.Client(base_url=f"{base}/v1", headers=headers, timeout=1800, trust_env=False)
        self._model = self._http.get("models").raise_for_status().json()["data"][0]["id"]

    def ask(self, content: Content, tokens: int) -> Timing:
        body = {
            "model": self._model,
            "messages": [{"role": "user", "content": [_wire_part(part) for part in content]}],
            "max_tokens": tokens,
            "temperature": 0,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        arrivals, generated, sent = [], None, time.perf_counter()
        with self._http.stream("POST", "chat/completions", json=body) as response:
            for line in response.raise_for_status().iter_lines():
                event = json.loads(line[5:]) if line.startswith("data: {") else {}
                generated = (event.get("usage") or {}).get("completion_tokens", generated)
                # A frame with only the role comes before any token is ready.
                if any(c["delta"].get("content") or not c["delta"].get("role") for c in event.get("choices", [])):
                    arrivals.append(time.perf_counter() - sent)
        if generated != tokens:
            raise RuntimeError(f"the server generated {generated} tokens instead of {tokens}")
        return Timing(arrivals)


def _wire_part(part: str | Picture) -> dict[str, Any]:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    kind = "png" if part.data.startswith(b"\x89PNG") else "jpeg"
    return {
        "type": "image_url",
        "image_url": {"url": f"data:image/{kind};base64,{base64.b64encode(part.data).decode()}"},
    }
