"""A process that cleans up when the launcher ends, however it ends: a Serve application outlives its driver."""

import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress

from sgl_mm.replicas.cluster import join_ray

_REMOVALS = 10


class Janitor:
    def __init__(self, *job: str) -> None:
        """The job is `folder PATH` or `application ADDRESS NAME`."""
        command = [sys.executable, "-m", __name__, *job]
        self._child = subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True)

    def dismiss(self) -> None:
        self._child.kill()
        self._child.communicate()


def remove_application(name: str) -> None:
    from ray import serve

    with suppress(TimeoutError):  # a replica is still loading; Ray removes it when it can
        serve.delete(name)
    status = serve.status()
    if not (status.applications or status.proxies):  # as we start it. Left so, it would serve nobody's HTTP
        serve.shutdown()


def main() -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    os.read(0, 1)
    match sys.argv[1:]:
        case ["application", address, name]:
            join_ray(address)
            remove_application(name)
        case ["folder", folder]:
            for _ in range(_REMOVALS):  # Ray's processes may write a last line as they end
                shutil.rmtree(folder, ignore_errors=True)
                time.sleep(0.5)


if __name__ == "__main__":
    main()
