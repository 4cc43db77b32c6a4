"""The `s` of a program. The first one runs what it is given at once; a fork runs it in a thread of its own."""

import asyncio
import threading
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any, Self

from sgl_lang.expressions import Addable, RoleBegin, RoleEnd, checked, role
from sgl_lang.interpreter import Interpreter


class ProgramState:
    def __init__(self, interpreter: Interpreter) -> None:
        self._interpreter = interpreter
        self._queue: deque[Callable[[], None]] = deque()  # the first is running
        self._worker: threading.Thread | None = None
        self._error: BaseException | None = None
        self._error_was_seen = self._is_in_background = False
        self._forks: list[ProgramState] = []
        self.ret_value: Any = None

    def __iadd__(self, expression: Addable) -> Self:
        self._submit(partial(self._run, checked(expression)))
        return self

    def system(self, content: Addable | None = None) -> Any:
        return self._role("system", content)

    def user(self, content: Addable | None = None) -> Any:
        return self._role("user", content)

    def assistant(self, content: Addable | None = None) -> Any:
        return self._role("assistant", content)

    @contextmanager
    def var_scope(self, name: str) -> Iterator[None]:
        """The text that the block adds becomes a variable."""
        own, starts = self._interpreter, list[int]()

        def store() -> None:
            own.store(name, text := own.transcript.text()[starts[0] :], text)

        self._submit(lambda: starts.append(len(own.transcript.text())))
        yield
        self._submit(store)

    def fork(self, size: int = 1) -> "Forks":
        self.sync()
        forks = [ProgramState(self._interpreter.branch()) for _ in range(size)]
        self._forks += forks
        return Forks(forks, self)

    @contextmanager
    def copy(self) -> Iterator["ProgramState"]:
        forks = self.fork()
        yield forks[0]
        forks.join()

    def __getitem__(self, name: str) -> Any:
        """Waits for the variable. If the program failed before it set it, this raises that error."""
        self._settle(name)
        if name not in self._interpreter.variables:
            self.sync()
        return self._interpreter.variables[name]

    def __setitem__(self, name: str, value: Any) -> None:
        self._submit(partial(self._interpreter.store, name, value, str(value)))

    def __contains__(self, name: str) -> bool:
        self._settle()
        return name in self._interpreter.variables

    get_var, set_var = __getitem__, __setitem__

    def get_meta_info(self, name: str) -> Any:
        self._settle(name)
        return self._interpreter.meta_info.get(name)

    def text(self) -> str:
        self.sync()
        return self._interpreter.transcript.text()

    def messages(self) -> list[dict[str, Any]]:
        self.sync()
        return self._interpreter.transcript.messages()

    def sync(self) -> None:
        """Waits for all that was added, and raises if any of it failed."""
        if error := self.error():
            raise error

    def error(self) -> BaseException | None:
        self._settle()
        self._error_was_seen = self._error is not None
        return self._error

    def text_iter(self, var_name: str | None = None) -> Iterator[str]:
        """The program's text, or one variable's, as it is written."""
        own, given, is_done = self._interpreter, 0, False
        while not is_done:
            with own.changed:
                is_done = not self._queue or var_name in own.variables
                text = own.transcript.text() if var_name is None else own.texts.get(var_name, "")
                if len(text) <= given and not is_done:
                    own.changed.wait()
            if len(text) > given:
                yield text[given : (given := len(text))]
        if var_name not in own.variables:
            self.sync()

    async def text_async_iter(self, var_name: str | None = None, return_meta_data: bool = False) -> AsyncIterator[Any]:
        pieces = self.text_iter(var_name)
        while (piece := await asyncio.to_thread(next, pieces, None)) is not None:
            yield (piece, self._interpreter.meta_info.get(var_name or "")) if return_meta_data else piece

    def __repr__(self) -> str:
        return f"ProgramState({self._interpreter.transcript.text()!r})"

    def _run_program(self, program: Callable[[], Any], *, in_background: bool = False) -> None:
        """A program ends when its forks have. Its error is kept, not raised."""

        def run() -> None:
            try:
                self.ret_value = program()
                self._wait_for_forks()
            except BaseException:
                self._interpreter.stopped.set()
                raise

        if in_background:
            self._is_in_background = True
            return self._submit(run)
        self._worker = threading.current_thread()
        try:
            run()
        except Exception as error:
            self._error = error
        self._worker = None
        return None

    def _run(self, expression: Addable) -> None:
        """An expression that fails adds nothing, so a program that catches the error can go on."""
        before = self._interpreter.transcript
        try:
            self._interpreter.run(expression)
        except Exception:
            self._interpreter.transcript = before
            raise

    def _role(self, name: str, content: Addable | None) -> AbstractContextManager[None] | None:
        if content is None:
            return self._role_block(name)
        self += role(name, content)
        return None

    @contextmanager
    def _role_block(self, name: str) -> Iterator[None]:
        self += RoleBegin(name)
        try:
            yield
        finally:
            self += RoleEnd(name)

    def _submit(self, step: Callable[[], None]) -> None:
        if threading.current_thread() is self._worker:
            return step()
        with self._interpreter.changed:
            if self._error is None:
                self._queue.append(step)
                if len(self._queue) == 1:
                    self._worker = threading.Thread(target=self._work, daemon=True)
                    self._worker.start()
        return None

    def _work(self) -> None:
        is_busy = True
        while is_busy:
            try:
                self._queue[0]()
            except BaseException as error:
                self._error = error
            with self._interpreter.changed:
                self._queue.clear() if self._error else self._queue.popleft()
                is_busy = bool(self._queue)
                self._interpreter.changed.notify_all()

    def _settle(self, name: str | None = None) -> None:
        """Waits for all that was added. Of a program that streams, one variable can be had before its end."""

        def is_ready() -> bool:
            return not self._queue or (self._is_in_background and name in self._interpreter.variables)

        if threading.current_thread() is not self._worker:
            with self._interpreter.changed:
                self._interpreter.changed.wait_for(is_ready)

    def _wait_for_forks(self) -> None:
        """A fork's error that the program never saw is the program's."""
        for fork in self._forks:
            if not fork._error_was_seen:
                fork.sync()
            fork._wait_for_forks()


class Forks(Sequence[ProgramState]):
    def __init__(self, states: list[ProgramState], parent: ProgramState) -> None:
        self.states, self._parent, self._start = states, parent, parent._interpreter.transcript

    def __len__(self) -> int:
        return len(self.states)

    def __getitem__(self, index: Any) -> Any:
        return self.states[index]

    def __setitem__(self, index: int, state: ProgramState) -> None:
        """`forks[i] += ...` ends by assigning the same state back."""
        self.states[index] = state

    def __iadd__(self, other: Addable | Sequence[Addable] | Callable[[int], Addable]) -> Self:
        """The same for each fork, or one each: from a list, or from a function of the fork's number."""
        each = [other] * len(self)
        if isinstance(other, list | tuple):
            each = list(other)
        elif callable(other):
            each = [other(index) for index in range(len(self))]
        for state, expression in zip(self.states, each, strict=True):
            state += checked(expression)
        return self

    def join(self, mode: str = "gather_variable") -> None:
        """Waits for all. The parent gets their new variables as lists, or with `concate_and_append` their text."""
        if mode not in ("gather_variable", "concate_and_append"):
            raise ValueError(f"There is no mode {mode!r}.")
        if error := next(filter(None, [state.error() for state in self.states]), None):
            raise error
        parent, branches = self._parent, [state._interpreter for state in self.states]
        if mode == "concate_and_append":
            for part in (part for branch in branches for part in branch.transcript.since(self._start)):
                parent += part
            return
        for name in dict.fromkeys(name for branch in branches for name in branch.variables if name not in parent):
            parent[name] = [branch.variables[name] for branch in branches if name in branch.variables]
