"""`sgl-mm transcribe`: writes subtitles or text beside each recording, and resumes where it stopped."""

import argparse
import json
import os
import sys
from collections.abc import Sequence
from contextlib import closing
from dataclasses import fields
from pathlib import Path

from sgl_mm.checkpoint import Checkpoint
from sgl_mm.errors import RequestError, StartupError
from sgl_mm.models.registry import family_of
from sgl_mm.offline.recordings import Recording, find_recordings
from sgl_mm.server_args import ServerArgs

DEFAULT_MODEL = "openai/whisper-base"
RESPONSE_FORMATS = {"srt": "srt", "vtt": "vtt", "txt": "text", "json": "verbose_json"}
_SERVER_FLAGS = ("model_path", "device", "dtype", "quantization", "max_recording_seconds")
_FIELDS = ("language", "prompt", "temperature", "seed", "max_line_width", "max_line_count", "max_cue_seconds")


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    found = find_recordings(args.paths, args.format)
    if not found:
        print(f"There is no sound or video file in {', '.join(map(str, args.paths))}.", file=sys.stderr)
        return 1
    wanted = [recording for recording in found if args.overwrite or not _is_done(recording)]
    try:
        failed = _transcribe(wanted, args) if wanted else 0
    except (StartupError, RequestError) as error:
        print(_in_flags(error) if isinstance(error, RequestError) else error, file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("Stopped. The same command goes on from here.", file=sys.stderr)
        return 130
    skipped = len(found) - len(wanted)
    already = f", {skipped} already done (--overwrite does them again)" if skipped else ""
    print(f"{len(wanted) - failed} written, {failed} failed{already}.", file=sys.stderr)
    return int(failed > 0)


def _is_done(recording: Recording) -> bool:
    return os.path.lexists(recording.target) and os.path.lexists(recording.source)


def _transcribe(recordings: Sequence[Recording], args: argparse.Namespace) -> int:
    """Returns how many failed."""
    if not any(os.path.lexists(recording.source) for recording in recordings):  # not worth loading a model for
        raise StartupError(f"There is no file {', '.join(str(recording.source) for recording in recordings)}.")

    # Imported late: a run with nothing to do ends at once.
    from sgl_mm.api.schemas import TranscriptionRequest, parse
    from sgl_mm.offline.runtime import Runtime
    from sgl_mm.offline.transcribing import Transcribing

    given = {name: getattr(args, name) for name in _FIELDS if getattr(args, name) is not None}
    given |= {"response_format": RESPONSE_FORMATS[args.format], "to_language": args.translate_to}
    if args.word_timestamps:
        if args.format != "json":
            raise StartupError("--word-timestamps needs --format json.")
        given["timestamp_granularities"] = ["word"]
    body = parse(TranscriptionRequest, json.dumps(given).encode())
    if not family_of(Checkpoint.open(args.model_path)).transcribes:
        raise StartupError(f"{args.model_path} can't transcribe. Try --model-path {DEFAULT_MODEL}.")
    with closing(Runtime(ServerArgs(**{name: getattr(args, name) for name in _SERVER_FLAGS}))) as runtime:
        job = Transcribing(runtime.manager, body, translate=bool(args.translate_to), overwrite=args.overwrite)
        return runtime.submit(job.run(recordings)).result()


def _in_flags(error: RequestError) -> str:
    """The route's message names a field, and the user gave a flag."""
    if not error.param:
        return error.message
    name = {"to_language": "translate_to", "timestamp_granularities": "word_timestamps"}.get(error.param, error.param)
    return error.message.replace(f"{error.param}:", f"--{name.replace('_', '-')}:", 1)


def _parser() -> argparse.ArgumentParser:
    about = "Writes subtitles or text beside each recording. After a kill, the same command goes on where it stopped."
    parser = argparse.ArgumentParser("sgl-mm transcribe", description=about, allow_abbrev=False)
    parser.add_argument("paths", nargs="+", type=Path, metavar="FILE_OR_FOLDER", help="folders are searched in depth")

    add = parser.add_argument_group("output").add_argument
    add("--format", choices=RESPONSE_FORMATS, default="srt", help="json has segments and their times (default: srt)")
    add("--overwrite", action="store_true", help="replace outputs that exist, instead of skipping their recordings")
    add("--word-timestamps", action="store_true", help="add each word's times to json")
    add("--max-line-width", type=int, metavar="N", help="characters in a subtitle's line (default: 42)")
    add("--max-line-count", type=int, metavar="N", help="lines in a subtitle (default: 2)")
    add("--max-cue-seconds", type=float, metavar="S", help="the longest that a subtitle is shown (default: 7)")

    add = parser.add_argument_group("speech").add_argument
    add("--language", help="a code or an English name (default: detected)")
    add("--translate-to", metavar="LANGUAGE", help="write a translation, such as into en")
    add("--prompt", help="text in the style and spelling that you want")
    add("--temperature", type=float, help="where decoding starts (default: 0)")
    add("--seed", type=int, help="makes a temperature over 0 repeatable")

    add = parser.add_argument_group("model").add_argument
    for flag in fields(ServerArgs):
        if flag.name in _SERVER_FLAGS:
            options = {name: value for name, value in flag.metadata.items() if name != "group"}
            add("--" + flag.name.replace("_", "-"), default=flag.default, **options)
    parser.set_defaults(model_path=DEFAULT_MODEL)
    return parser
