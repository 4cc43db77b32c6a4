"""The API key and web origins, on HTTP and on WebSockets, and what the log says of each request."""

import logging
import re
from functools import partial

import pytest
from fastapi import FastAPI, WebSocket
from starlette.testclient import TestClient, WebSocketDenialResponse

from sgl_mm.api.access import AllowOrigins, RequireKey
from sgl_mm.api.error_replies import ReportErrors
from sgl_mm.api.request_log import RequestLog, template_among

PAGE, KEY = "https://app.example", {"Authorization": "Bearer key"}


def guarded(*origins):
    app = FastAPI()

    @app.get("/broken/{name}")
    def broken(name):
        raise RuntimeError("a bug")

    @app.websocket("/socket")
    async def socket(connection: WebSocket):
        await connection.accept()
        await connection.close()

    app.add_middleware(ReportErrors)
    app.add_middleware(RequireKey, "key", {"/health"})
    app.add_middleware(AllowOrigins, origins, ["x-request-id"])
    app.add_middleware(RequestLog, partial(template_among, app.routes), lambda *_: None)
    return TestClient(app, base_url="http://testserver")


@pytest.mark.parametrize(
    ("origins", "headers", "subprotocols", "status"),
    [
        ((), KEY, None, 101),
        ((), {}, ["realtime", "openai-insecure-api-key.key"], 101),
        ((), {}, ["realtime", "openai-insecure-api-key.wrong"], 401),
        ((), {}, ["key"], 401),
        ((), {**KEY, "Origin": "http://testserver"}, None, 101),
        ((), {**KEY, "Origin": "http://testserver:8000"}, None, 403),
        ((), {**KEY, "Origin": "null"}, None, 403),
        ((), {**KEY, "Origin": PAGE}, None, 403),
        ((PAGE + "/",), {**KEY, "Origin": PAGE}, None, 101),
        (("*",), {**KEY, "Origin": PAGE}, None, 101),
        (("*",), {"Origin": PAGE}, None, 401),
    ],
)
def test_a_websocket_needs_the_key_and_an_allowed_origin(origins, headers, subprotocols, status):
    try:
        with guarded(*origins).websocket_connect("/socket", subprotocols, headers=dict(headers)):
            got = 101
    except WebSocketDenialResponse as denial:
        got = denial.status_code
    assert got == status


def test_a_bug_gives_a_500_that_a_page_can_read_and_the_log_can_find(caplog):
    with caplog.at_level(logging.INFO, "sgl_mm"):
        response = guarded(PAGE).get("/broken/private?q=private", headers={**KEY, "Origin": PAGE})
    assert (response.status_code, response.json()["error"]["type"]) == (500, "server_error")
    assert response.headers["access-control-allow-origin"] == PAGE
    failure, line = (record.getMessage() for record in caplog.records if record.name.startswith("sgl_mm"))
    own_id = response.headers["x-request-id"]
    assert failure == f"{own_id} failed" and re.fullmatch(rf"{own_id} GET /broken/{{name}} 500 [\d.]+ s", line)


@pytest.mark.parametrize(("origins", "allowed"), [((), None), ((PAGE,), PAGE), (("*",), "*"), ((PAGE + "s",), None)])
def test_a_preflight_needs_no_key(origins, allowed):
    headers = {"Origin": PAGE, "Access-Control-Request-Method": "GET", "Access-Control-Request-Headers": "x-own"}
    response = guarded(*origins).options("/broken/a", headers=headers)
    assert response.headers.get("access-control-allow-origin") == allowed
    if allowed:
        assert (response.status_code, response.headers["access-control-allow-headers"]) == (200, "x-own")
    else:
        assert response.status_code == 403 and "--allowed-origins" in response.text
