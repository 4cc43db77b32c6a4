"""`python -m sgl_mm.launch_server`: this process tokenizes and serves HTTP, and its child schedules."""

import json
import logging
import shlex
import signal
import socket
import sys
from contextlib import closing
from typing import Any

from sgl_mm.checkpoint import Checkpoint
from sgl_mm.errors import StartupError
from sgl_mm.logs import configure_logging
from sgl_mm.models.registry import family_of
from sgl_mm.server_args import ServerArgs
from sgl_mm.tokenizer.scheduler_process import SchedulerProcess


def main() -> int:
    args = ServerArgs.parse()
    configure_logging()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # until we serve, it acts like Ctrl-C
    try:
        with closing(_bind(args.host, args.port)) as listener, closing(SchedulerProcess()) as scheduler:
            return _load_and_serve(args, listener, scheduler)
    except StartupError as error:
        print(error, file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 0


def _load_and_serve(args: ServerArgs, listener: socket.socket, scheduler: SchedulerProcess) -> int:
    logging.getLogger("sgl_mm").info("Loading %s.", args.model_path)
    checkpoint = Checkpoint.open(args.model_path)
    family_of(checkpoint)
    if args.load_format != "dummy":
        checkpoint.download_weights()
    scheduler.load(checkpoint, args)

    # Imported while the scheduler loads the model.
    from sgl_mm.api.server import Server
    from sgl_mm.tokenizer.manager import TokenizerManager

    manager = TokenizerManager(args, checkpoint, scheduler)
    greeting = _greeting(args, listener.getsockname()[1], manager.takes_images)
    return Server(manager, scheduler, lambda: print(greeting, flush=True)).run_until_stopped(listener)


def _bind(host: str, port: int) -> socket.socket:
    """Before the model loads, so that a port in use is reported at once."""
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, proto=socket.IPPROTO_TCP)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((host, port))
    except OSError as error:
        listener.close()
        raise StartupError(f"Can't listen on {host}, port {port}: {error.strerror}. Try --port or --host.") from error
    return listener


def _greeting(args: ServerArgs, port: int, takes_images: bool) -> str:
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(args.host, args.host)
    url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    key = ' -H "Authorization: Bearer $API_KEY"' if args.api_key else ""
    curl = f"curl {url}/v1/chat/completions -H 'Content-Type: application/json'{key}"

    def body(content: Any) -> str:
        return json.dumps({"messages": [{"role": "user", "content": content}], "max_tokens": 100})

    text = f"\nServing on {url}. Try:\n\n{curl} -d {shlex.quote(body('Name three rivers in Europe.'))}\n"
    if takes_images:
        photo = {"type": "image_url", "image_url": {"url": "data:;base64,$(base64 < photo.jpg | tr -d '\r\n')"}}
        question = body([photo, {"type": "text", "text": "Describe this picture."}])
        text += f"\nOr, with a photo.jpg of yours:\n\n{curl} -d @- <<END\n{question}\nEND\n"
    return text


if __name__ == "__main__":
    sys.exit(main())
