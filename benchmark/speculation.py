"""Time one stream with and without --speculative-algorithm NGRAM, on replies that copy their prompt more or less."""

import argparse
import inspect
import time
from statistics import median
from typing import Any

import sgl_mm

REPORT = """The committee met on the third of March to discuss the repair of the old bridge. The engineer said that
the northern pier had moved by four centimetres since the autumn, and that heavy vehicles should be kept off the bridge
until it was shored up. The treasurer replied that there was money for a survey but none for the work itself. It was
agreed to write to the county, and to meet again in six weeks."""


def tasks() -> dict[str, tuple[str, float]]:
    """Each with its temperature."""
    code = inspect.getsource(speed)
    return {
        "edit code": (
            f"Write this function again, with `seconds` renamed to `elapsed`:\n{code}",
            0,
        ),
        "answer from a text": (f"{REPORT}\n\nWhat did the engineer say, and what was agreed?", 0),
        "free prose, sampled": ("Tell a long story about a lighthouse.", 1),
    }


def speed(engine: Any, prompt: str, temperature: float) -> tuple[float, str]:
    messages = [{"role": "user", "content": prompt}]
    engine.chat(messages, max_tokens=1)
    start = time.perf_counter()
    reply = engine.chat(messages, max_tokens=200, temperature=temperature, seed=1)
    seconds = time.perf_counter() - start
    return reply["usage"]["completion_tokens"] / seconds, reply["choices"][0]["message"]["content"]


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmark.speculation", description=__doc__)
    parser.add_argument("--model-path", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    with (
        sgl_mm.Engine(model_path=args.model_path) as plain,
        sgl_mm.Engine(model_path=args.model_path, speculative_algorithm="NGRAM") as guessing,
    ):
        for name, task in tasks().items():
            pairs = [(speed(plain, *task), speed(guessing, *task)) for _ in range(args.rounds)]
            ratio = median(fast / slow for (slow, _), (fast, _) in pairs)
            is_same = all(first == second for (_, first), (_, second) in pairs)
            print(f"{name}: {ratio:.2f} times the speed, with {'the same' if is_same else 'other'} text")


if __name__ == "__main__":
    main()
