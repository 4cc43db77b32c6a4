"""Write a long recording with a known text: Piper voices read generated sentences, with pauses of varied length.

Needs the piper-tts package. Beside OUTPUT.wav it writes OUTPUT.json, with each sentence's text and times.
"""

import argparse
import json
import random
import wave
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from piper import PiperVoice

RATE = 22050  # of all three voices
VOICES = (
    "en/en_US/ljspeech/medium/en_US-ljspeech-medium",
    "en/en_US/john/medium/en_US-john-medium",
    "en/en_GB/cori/high/en_GB-cori-high",
)
PARTS = (
    "Early in the morning|After the storm had passed|Without saying a word|For the second time that year|"
    "As the train left the station|To the surprise of the whole village|Long before the shops opened|Late last winter",
    "the old fisherman|my younger sister|a tired engineer|the new teacher|our friendly doctor|the captain of the ship|"
    "a famous painter|the mayor and her husband|a student from the north|the baker across the street",
    "carried|discovered|repaired|described|borrowed|painted|measured|photographed|delivered|examined",
    "a heavy wooden box|the broken radio|an enormous yellow umbrella|the missing letters|a basket of fresh apples|"
    "the narrow iron bridge|a map of the southern coast|the last silver coin|a small green boat|the kitchen window",
    "and then went home for dinner|while the children watched in silence|because nobody else would do it|"
    "although it was already getting dark|and wrote a long report about it|before the rain came back|"
    "with the help of a curious stranger|as quickly as possible|and never spoke of it again",
)


def load_voice(name: str) -> PiperVoice:
    return PiperVoice.load(*(hf_hub_download("rhasspy/piper-voices", name + end) for end in (".onnx", ".onnx.json")))


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmark.speech_corpus", description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    choose, voices = random.Random(args.seed), [load_voice(name) for name in VOICES]
    parts, sentences, length = list[np.ndarray](), list[dict[str, object]](), 0
    while length < args.minutes * 60 * RATE:
        opening, *rest = (choose.choice(options.split("|")) for options in PARTS)
        text = f"{opening}, {' '.join(rest)}."
        spoken = np.concatenate([chunk.audio_float_array for chunk in voices[len(sentences) // 8 % 3].synthesize(text)])
        pause = np.zeros(int(choose.choice((0.1, 0.2, 0.3, 0.5, 0.8, 1.5, 4)) * RATE))
        start, end = (length + len(pause) + np.flatnonzero(np.abs(spoken) > 0.03)[[0, -1]]) / RATE
        sentences.append({"text": text, "start": start, "end": end})
        parts += pause, spoken
        length += len(pause) + len(spoken)
    samples = 0.7 * np.concatenate(parts) + np.random.default_rng(args.seed).normal(0, 0.002, length)  # a quiet room
    with wave.open(str(args.output.with_suffix(".wav")), "wb") as file:
        file.setparams((1, 2, RATE, 0, "NONE", ""))
        file.writeframes((samples * 32767).astype("<i2").tobytes())
    args.output.with_suffix(".json").write_text(json.dumps(sentences))


if __name__ == "__main__":
    main()
