"""Writes subtitles beside a recording, with OpenAI's client (`pip install openai`).

scripts/serve --model-path openai/whisper-base &
python examples/subtitles.py talk.mp4
"""

import argparse
from pathlib import Path

from openai import OpenAI

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recording", type=Path)
    parser.add_argument("--url", default="http://127.0.0.1:30000")
    args = parser.parse_args()
    client = OpenAI(base_url=f"{args.url}/v1", api_key="unused", timeout=None)
    subtitles = client.audio.transcriptions.create(model="any", file=args.recording, response_format="srt")
    (target := args.recording.with_suffix(".srt")).write_text(subtitles, encoding="utf-8")
    print(f"Wrote {target}.")
