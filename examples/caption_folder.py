"""Captions each picture in a folder, with no server. A file that can't be read is reported, and the rest go on.

python examples/caption_folder.py photos > captions.jsonl
"""

import argparse
import json
import sys
from pathlib import Path

import sgl_lang as sgl
import sgl_mm

SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".heic", ".avif")


@sgl.function
def caption(s: sgl.ProgramState, picture: Path) -> None:
    s += sgl.user(sgl.image(picture, detail="low") + "Describe this picture in one sentence.")
    s += sgl.assistant(sgl.gen("caption", max_tokens=48))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model-path", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    args = parser.parse_args()
    pictures = sorted(path for path in args.folder.iterdir() if path.suffix.lower() in SUFFIXES)
    with sgl_mm.Engine(model_path=args.model_path) as engine:
        rows = [{"picture": picture} for picture in pictures]
        states = caption.run_batch(rows, backend=engine, temperature=0, progress_bar=True, generator_style=True)
        for picture, state in zip(pictures, states, strict=True):
            if error := state.error():
                print(f"{picture.name}: {error}", file=sys.stderr)
            else:
                print(json.dumps({"file": picture.name, "caption": state["caption"].strip()}))
