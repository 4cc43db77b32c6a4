"""`sgl-mm batch -i in.jsonl -o out.jsonl`: answers a file of requests, and resumes where it stopped."""

import argparse
import asyncio
import sys
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from tqdm import tqdm

from sgl_mm.api.error_replies import as_request_error, error_body
from sgl_mm.errors import RequestError, StartupError
from sgl_mm.offline.batch_files import Line, Results, read_lines
from sgl_mm.offline.engine import Engine
from sgl_mm.server_args import ServerArgs

FULL_QUEUE_WAIT_SECONDS = 0.2


def main(argv: Sequence[str] | None = None) -> int:
    about = "Answers a file of requests. After a kill, the same command goes on where it stopped."
    parser = argparse.ArgumentParser("sgl-mm batch", description=about, allow_abbrev=False)
    parser.add_argument("-i", "--input-file", type=Path, required=True, help="requests, in OpenAI's batch format")
    parser.add_argument("-o", "--output-file", type=Path, required=True, help="replies; rows in it are not run again")
    ServerArgs.add_flags(parser)
    flags = vars(parser.parse_args(argv))
    source, target = flags.pop("input_file"), flags.pop("output_file")
    try:
        failed, total = _run(source, target, flags)
    except (StartupError, RequestError, OSError) as error:
        print(error, file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("Stopped. The same command goes on from here.", file=sys.stderr)
        return 130
    print(f"{total - failed} of {total} requests succeeded. The replies are in {target}.", file=sys.stderr)
    return 0


def _run(source: Path, target: Path, flags: dict[str, Any]) -> tuple[int, int]:
    """Returns how many rows failed, of how many."""
    if not source.is_file():  # it is read twice, so a pipe won't do
        raise StartupError(f"There is no file {source}.")
    wanted = {line.id for line in read_lines(source)}
    with closing(Results(target, wanted)) as results:
        if len(results.done) < len(wanted):
            lines = (line for line in read_lines(source) if line.id not in results.done)
            with Engine(**flags) as engine, tqdm(total=len(wanted), initial=len(results.done), unit="row") as progress:
                asyncio.run(_answer_all(engine, lines, results, progress, flags["max_running_requests"]))
        return sum(not succeeded for succeeded in results.done.values()), len(wanted)


async def _answer_all(engine: Engine, lines: Iterator[Line], results: Results, progress: Any, at_once: int) -> None:
    async def work() -> None:
        for line in lines:
            status, body = await _answer(engine, line)
            results.add(line, status, body)
            if status != 200:
                progress.write(f"Line {line.number}: {body['error']['message']}", file=sys.stderr)
            progress.update()

    await asyncio.gather(*(work() for _ in range(at_once)))


async def _answer(engine: Engine, line: Line) -> tuple[int, Any]:
    if line.request is None:
        return 400, error_body(RequestError(f"The line is no request: {line.problem}.", code="invalid_line"))
    while True:
        try:
            return 200, await engine.async_request(line.request.url, line.request.body)
        except Exception as raised:
            error = as_request_error(raised)
        if error.status == 503:  # not this row's fault, so it must stay undone
            raise error
        if error.status != 429:
            return error.status, error_body(error)
        await asyncio.sleep(FULL_QUEUE_WAIT_SECONDS)


if __name__ == "__main__":
    sys.exit(main())
