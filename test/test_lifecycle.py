"""Processes, signals, clients that leave, and failures at start."""

import json
import os
import select
import signal
import socket
import tempfile
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

import httpx2
import openai
import psutil
import pytest
from support import launch, user, wait_for
from tiny_models import write_llama

ENDLESS = {"max_tokens": 200_000}


@pytest.fixture(scope="module")
def long_winded(tmp_path_factory):
    return write_llama(tmp_path_factory.mktemp("long"), max_position_embeddings=250_000)


@pytest.fixture
def sockets(monkeypatch):
    """Lists the socket folders of the servers that a test starts."""
    with tempfile.TemporaryDirectory() as folder:
        monkeypatch.setenv("TMPDIR", folder)
        yield lambda: list(Path(folder).glob("sgl_mm-*"))


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize("ready", [True, False], ids=["serving", "loading"])
@pytest.mark.parametrize(
    "stop",
    [lambda pid: os.killpg(pid, signal.SIGINT), lambda pid: os.kill(pid, signal.SIGTERM)],
    ids=["Ctrl-C", "SIGTERM"],
)
def test_a_signal_leaves_nothing_behind(llama, sockets, stop, ready):
    with launch("--model-path", llama, wait=ready, start_new_session=True) as server:
        scheduler = server.scheduler
        wait_for(lambda: (sockets()[0] / "scheduler").exists())
        assert sockets()[0].stat().st_mode & 0o077 == 0
        stop(server.process.pid)
        assert server.process.wait(30) == 0
        assert is_gone(scheduler) and sockets() == []
        assert "Traceback" not in server.log.read_text()


def test_sigterm_lets_a_running_request_finish(llama):
    with launch("--model-path", llama) as server:
        stream = server.chat(user("Hi"), stream=True, max_tokens=1000)
        server.process.terminate()
        assert list(stream)[-1].choices[0].finish_reason == "length"


def test_the_scheduler_follows_the_tokenizer(llama, sockets):
    with launch("--model-path", llama) as server:
        scheduler = server.scheduler
        server.process.kill()
        wait_for(lambda: is_gone(scheduler))
        assert sockets() == []


ONE_RUNS_ONE_WAITS = "--max-running-requests", 1, "--max-queued-requests", 1


def test_when_the_scheduler_dies_open_requests_get_a_503(long_winded, sockets):
    with launch("--model-path", long_winded, *ONE_RUNS_ONE_WAITS) as server, ThreadPoolExecutor() as pool:
        running = server.chat(user("Hi"), stream=True, **ENDLESS)
        others = as_completed([pool.submit(server.chat, user("Hi")) for _ in range(2)])
        assert next(others).exception().status_code == 429  # so the other one is in the queue
        server.scheduler.kill()
        with pytest.raises(openai.APIError, match="scheduler has stopped") as caught:
            list(running)
        assert (caught.value.code, next(others).exception().status_code) == ("503", 503)
        assert server.process.wait(30) == 1
        assert sockets() == []


def test_a_request_that_is_still_fetching_gets_its_503_too(smolvlm):
    flags = "--model-path", smolvlm, "--allowed-media-hosts", "127.0.0.1"
    with launch(*flags) as server, socket.create_server(("127.0.0.1", 0)) as mute, ThreadPoolExecutor() as pool:
        url = f"http://127.0.0.1:{mute.getsockname()[1]}/photo.png"
        reply = pool.submit(server.chat, user({"type": "image_url", "image_url": {"url": url}}))
        mute.settimeout(60)
        with mute.accept()[0]:
            server.scheduler.kill()
            assert reply.exception().status_code == 503


def test_clients_that_leave_give_up_their_places(long_winded):
    def open_request(stream):
        body = json.dumps({"prompt": "Hi", "ignore_eos": True, "stream": stream, **ENDLESS})
        connection = socket.create_connection(("127.0.0.1", httpx2.URL(server.url).port))
        head = f"POST /v1/completions HTTP/1.1\r\nHost: test\r\nContent-Length: {len(body)}\r\n\r\n"
        connection.sendall((head + body).encode())
        return connection

    def one_is_refused(connections):
        return any(b"retry-after: 1" in ready.recv(4096) for ready in select.select(connections, [], [], 1)[0])

    with launch("--model-path", long_winded, *ONE_RUNS_ONE_WAITS) as server:
        for stream in (True, False):
            with open_request(stream) as first, open_request(stream) as second, open_request(stream) as third:
                wait_for(lambda: one_is_refused([first, second, third]))
            wait_for(lambda: server.post("/v1/completions", prompt="Hi", n=2).status_code == 200)
        assert "Traceback" not in server.log.read_text()


def test_failures_at_start_end_in_one_sentence(llama, tmp_path, sockets):
    (tmp_path / "config.json").write_text('{"architectures": ["Unheard"]}')
    with socket.create_server(("127.0.0.1", 0)) as taken:
        cases = {
            ("--model-path", tmp_path): "These are: ",
            ("--model-path", tmp_path / "missing"): "There is no folder",
            ("--model-path", llama, "--port", taken.getsockname()[1]): "Try --port",
            ("--model-path", llama, "--context-length", 5000): "the model's limit is 4096",
        }
        for flags, message in cases.items():
            with launch(*flags, wait=False) as server:
                assert server.process.wait(120) == 1
                log = server.log.read_text()
                assert message in log.splitlines()[-1] and "Traceback" not in log
    assert sockets() == []
