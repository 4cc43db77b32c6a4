"""Word error rate, cue timing and speed on a recording from benchmark.speech_corpus, for any OpenAI-compatible URL."""

import argparse
import json
import re
import time
from collections.abc import Sequence
from difflib import SequenceMatcher
from pathlib import Path
from typing import Any

import httpx2
import numpy as np

_CUE = re.compile(r"(\d+):(\d+):(\d+),(\d+) --> .*\n((?:.+\n)+)")


def words_of(text: str) -> list[str]:
    return re.findall(r"[\w']+", text.lower())


def word_error_rate(truth: Sequence[str], heard: Sequence[str]) -> float:
    columns, others = np.arange(len(heard) + 1), np.array(heard)
    distances = columns
    for row, word in enumerate(truth, 1):
        without_insertions = np.concatenate([[row], np.minimum(distances[1:] + 1, distances[:-1] + (others != word))])
        distances = np.minimum.accumulate(without_insertions - columns) + columns
    return distances[-1] / len(truth)


def cue_errors(sentences: list[dict[str, Any]], srt: str) -> list[float]:
    """Seconds between a cue's start and the speech, for each cue that opens a sentence: only those times are known."""
    truth, heard = list[str](), list[str]()
    spoken_at, shown_at = {}, {}
    for sentence in sentences:
        spoken_at[len(truth)] = sentence["start"]
        truth += words_of(sentence["text"])
    for hours, minutes, seconds, milliseconds, text in _CUE.findall(srt):
        shown_at[len(heard)] = 3600 * int(hours) + 60 * int(minutes) + int(seconds) + int(milliseconds) / 1000
        heard += words_of(text)
    blocks = SequenceMatcher(None, truth, heard, autojunk=False).get_matching_blocks()
    pairs = ((a + n, b + n) for a, b, size in blocks for n in range(size))
    return [abs(shown_at[b] - spoken_at[a]) for a, b in pairs if a in spoken_at and b in shown_at]


def transcribe(url: str, recording: Path, response_format: str) -> str:
    with recording.open("rb") as file:
        form = {"model": "whisper-1", "language": "en", "response_format": response_format}
        address = f"{url.rstrip('/').removesuffix('/v1')}/v1/audio/transcriptions"
        return (
            httpx2.post(address, data=form, files={"file": file}, timeout=3600, trust_env=False).raise_for_status().text
        )


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmark.speech", description=__doc__)
    parser.add_argument("recording", type=Path)
    parser.add_argument("--url", nargs="+", default=["http://127.0.0.1:30000"], help="a row for each")
    parser.add_argument("--no-cues", action="store_true", help="for servers that write no subtitles")
    args = parser.parse_args()
    sentences = json.loads(args.recording.with_suffix(".json").read_text())
    truth = words_of(" ".join(sentence["text"] for sentence in sentences))
    for url in args.url:
        started = time.perf_counter()
        text = json.loads(transcribe(url, args.recording, "json"))["text"]
        speed = sentences[-1]["end"] / (time.perf_counter() - started)
        print(
            f"{url}: {word_error_rate(truth, words_of(text)):.2%} of {len(truth)} words wrong, {speed:.1f} s a second"
        )
        if not args.no_cues:
            errors = cue_errors(sentences, transcribe(url, args.recording, "srt"))
            late = sum(error > 0.3 for error in errors)
            print(f"  {len(errors)} cues: median {np.median(errors):.2f} s, worst {max(errors):.2f} s, {late} over 0.3")


if __name__ == "__main__":
    main()
