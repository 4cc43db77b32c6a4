"""Time what programs add: forks of one photo against one question, and decoding under a schema against without."""

import argparse
import datetime
import secrets
import time
from collections import defaultdict
from statistics import median
from typing import Any, Literal

from pydantic import BaseModel, Field

import sgl_lang as sgl
from benchmark.client import Inputs

FORKS, ANSWER_TOKENS = 8, 32


class Address(BaseModel):
    street: str = Field(max_length=40)
    city: str = Field(max_length=30)


class Job(BaseModel):
    title: str = Field(max_length=40)
    since: datetime.date
    kind: Literal["full time", "part time"]


class Person(BaseModel):
    name: str = Field(max_length=40)
    age: int = Field(ge=0, le=120)
    address: Address
    jobs: list[Job] = Field(min_length=1, max_length=2)
    summary: str | None = Field(max_length=120)


@sgl.function
def ask(s: sgl.ProgramState, photo: bytes, questions: list[str]) -> None:
    s += sgl.user_begin() + sgl.image(photo)
    forks = s.fork(len(questions))
    forks += [question + sgl.user_end() + sgl.assistant(sgl.gen("answer")) for question in questions]
    forks.join()


@sgl.function
def invent(s: sgl.ProgramState, **options: Any) -> None:
    s += sgl.user("Invent a person, and describe them as JSON.") + sgl.assistant(sgl.gen("person", **options))


def seconds_for(forks: int, inputs: Inputs) -> float:
    photo, questions = inputs.photo().data, [inputs.question() for _ in range(forks)]
    start = time.perf_counter()
    ask.run(photo, questions, max_new_tokens=ANSWER_TOKENS, ignore_eos=True, temperature=0)
    return time.perf_counter() - start


def timed_batch(rows: list[dict[str, Any]], streams: int) -> tuple[list[int], float]:
    """Each reply's length, and the seconds for all. A reply that fails or does not validate raises."""
    start = time.perf_counter()
    states = invent.run_batch(rows, num_threads=streams)
    seconds = time.perf_counter() - start
    for state in states:
        state.sync()
    return [state.get_meta_info("person")["completion_tokens"] for state in states], seconds


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmark.programs", description=__doc__)
    parser.add_argument("--url", default="http://127.0.0.1:30000")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--replies", type=int, default=200, help="at 16 streams; one stream takes a twentieth")
    args = parser.parse_args()
    sgl.set_default_backend(sgl.RuntimeEndpoint(args.url))
    inputs, ratios = Inputs(secrets.randbits(32)), defaultdict(list)
    timed_batch([{"schema": Person}], 1)
    for _ in range(args.rounds):
        one, many = seconds_for(1, inputs), seconds_for(FORKS, inputs)
        ratios[f"{FORKS} forks over one question, in time"].append(many / one)
        for streams, count in ((1, max(1, args.replies // 20)), (16, args.replies)):
            lengths, constrained = timed_batch([{"schema": Person}] * count, streams)
            _, free = timed_batch([{"max_tokens": length, "ignore_eos": True} for length in lengths], streams)
            ratios[f"under a schema over without, in tokens/s at {streams}"].append(free / constrained)
    for name, values in ratios.items():
        print(f"{name}: {median(values):.2f} ({min(values):.2f} to {max(values):.2f})")


if __name__ == "__main__":
    main()
