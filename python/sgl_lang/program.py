"""`@function`, and the ways to run what it decorates."""

import inspect
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial, update_wrapper
from typing import Any

from tqdm.auto import tqdm

from sgl_lang.backend import Backend, chosen_backend
from sgl_lang.expressions import OPTIONS
from sgl_lang.interpreter import Interpreter
from sgl_lang.state import ProgramState

SGLANG_DEFAULTS = {"temperature": 1.0, "top_p": 1.0, "top_k": -1}
AUTO_THREADS = 64  # what a server runs at once by default


class Program:
    def __init__(self, body: Callable[..., Any]) -> None:
        update_wrapper(self, body)
        self._body, self._parameters = body, inspect.signature(body).parameters

    def bind(self, **arguments: Any) -> "Program":
        return Program(partial(self._body, **arguments))

    def run(self, *args: Any, stream: bool = False, backend: Backend | None = None, **kwargs: Any) -> ProgramState:
        """Keywords that the function doesn't name are defaults for its `gen`s. With `stream`, this returns at once."""
        options = {name: kwargs.pop(name) for name in OPTIONS & kwargs.keys() - self._parameters.keys()}
        state = ProgramState(_interpreter(backend, options, streams=stream))
        state._run_program(partial(self._body, state, *args, **kwargs), in_background=stream)
        if not stream:
            state.sync()
        return state

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Given a state, it is a part of that state's program. Otherwise this is `run`."""
        return (self._body if args and isinstance(args[0], ProgramState) else self.run)(*args, **kwargs)

    def run_batch(
        self,
        batch_kwargs: Iterable[Mapping[str, Any] | Sequence[Any]],
        *,
        backend: Backend | None = None,
        num_threads: int | str = "auto",
        progress_bar: bool = False,
        generator_style: bool = False,
        **options: Any,
    ) -> Any:
        """A state for each row of arguments, in order. A row that fails has an `error()`, and the others go on."""
        if unknown := options.keys() - OPTIONS:
            raise TypeError(f"run_batch() has no option {min(unknown)!r}.")
        threads = AUTO_THREADS if num_threads == "auto" else int(num_threads)
        states = self._run_rows(
            batch_kwargs, partial(_interpreter, chosen_backend(backend), options), threads, progress_bar
        )
        return states if generator_style else list(states)

    def _run_rows(
        self, rows: Iterable[Any], new_interpreter: Callable[[], Interpreter], threads: int, progress_bar: bool
    ) -> Iterator[ProgramState]:
        def run_row(row: Any, interpreter: Interpreter) -> ProgramState:
            state = ProgramState(interpreter)
            state._run_program(
                lambda: self._body(state, **row) if isinstance(row, Mapping) else self._body(state, *row)
            )
            progress.update()
            return state

        pool, ahead = ThreadPoolExecutor(threads), deque[tuple[Future[ProgramState], Interpreter]]()
        with tqdm(total=len(rows) if isinstance(rows, Sized) else None, disable=not progress_bar) as progress:
            try:
                for row in rows:
                    ahead.append((pool.submit(run_row, row, interpreter := new_interpreter()), interpreter))
                    if len(ahead) > 4 * threads:
                        yield ahead.popleft()[0].result()
                while ahead:
                    yield ahead.popleft()[0].result()
            finally:
                for _, interpreter in ahead:
                    interpreter.stopped.set()
                pool.shutdown(wait=False, cancel_futures=True)


def _interpreter(backend: Backend | None, options: Mapping[str, Any], *, streams: bool = False) -> Interpreter:
    given = {name: value for name, value in options.items() if value is not None}
    return Interpreter(chosen_backend(backend), SGLANG_DEFAULTS | given, streams)


def function(body: Callable[..., Any] | None = None) -> Any:
    """Makes a program of a function whose first argument is the state."""
    return function if body is None else Program(body)
