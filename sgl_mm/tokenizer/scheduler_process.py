"""Starts the scheduler process, and leaves nothing of it behind."""

import os
import select
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from sgl_mm.checkpoint import Checkpoint
from sgl_mm.errors import StartupError
from sgl_mm.ipc.channel import tokenizer_channel
from sgl_mm.ipc.messages import Load, LoadFailed, Ready
from sgl_mm.models.registry import family_of
from sgl_mm.runner.plan import Capacity
from sgl_mm.server_args import ServerArgs

_LONGEST_FOLDER = 70  # a Unix socket's whole path has room for about 100 bytes


class SchedulerProcess:
    def __init__(self) -> None:
        # mkdtemp gives the folder to this user alone.
        too_deep = len(tempfile.gettempdir().encode()) > _LONGEST_FOLDER
        self._folder = Path(tempfile.mkdtemp(prefix="sgl_mm-", dir="/tmp" if too_deep else None))
        self.channel = tokenizer_channel(self._folder)
        # The child exits when its standard input closes, which it does even if we are killed.
        command = [sys.executable, "-m", "sgl_mm.scheduler.process", str(self._folder)]
        self._child = subprocess.Popen(command, stdin=subprocess.PIPE)

    def load(self, args: ServerArgs) -> Checkpoint:
        """Starts the loading, unless the checkpoint is one that we can't run."""
        args.check_scaling()
        checkpoint = Checkpoint.open(args.model_path)
        family_of(checkpoint)
        self.channel.send(Load(str(checkpoint.folder), checkpoint.hub_name, args))
        return checkpoint

    def wait_until_ready(self) -> Capacity:
        while True:
            match self.channel.receive_all():
                case [Ready(capacity)]:
                    return capacity
                case [LoadFailed(reason)]:
                    raise StartupError(reason)
            if (code := self._child.poll()) is not None:
                hint = " It may have run out of memory." if code == -9 else ""
                raise StartupError(f"The scheduler ended with code {code} while loading the model.{hint}")
            select.select([self.channel], [], [], 0.1)

    def wait_for_exit(self) -> int:
        return self._child.wait()

    def kill(self) -> None:
        """It holds nothing that must be saved. This takes no lock, so a signal handler may call it."""
        if self._child.returncode is None:
            with suppress(ProcessLookupError, ChildProcessError):
                os.kill(self._child.pid, signal.SIGKILL)
                os.waitpid(self._child.pid, 0)
        shutil.rmtree(self._folder, ignore_errors=True)

    def close(self) -> None:
        self.channel.close()
        self.kill()
