"""The routes."""

import time

import msgspec
from fastapi import FastAPI, Request, Response
from fastapi.responses import PlainTextResponse
from starlette.exceptions import HTTPException

from sgl_mm.api import info
from sgl_mm.api.encoder import add_encoder_routes
from sgl_mm.api.http import (
    FramesResponse,
    RequireKey,
    as_request_error,
    error_response,
    json_response,
    read_body,
    read_upload,
)
from sgl_mm.api.playground import add_playground
from sgl_mm.api.realtime.route import add_realtime
from sgl_mm.api.routes import JSON_ROUTES, open_route
from sgl_mm.api.schemas import TranscriptionRequest, parse
from sgl_mm.api.transcriptions import transcription
from sgl_mm.errors import RequestError
from sgl_mm.tokenizer.manager import TokenizerManager


def create_app(manager: TokenizerManager) -> FastAPI:
    app = FastAPI(openapi_url=None)
    if manager.args.api_key:
        app.add_middleware(RequireKey, key=manager.args.api_key)
    model_card = {
        "id": manager.model_name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "sgl_mm",
        "root": manager.args.model_path,
        "max_model_len": manager.capacity.context_length,
    }

    def add_json_route(path: str) -> None:
        async def respond(request: Request) -> Response:
            frames, stream = await open_route(manager, path, await read_body(request, manager.args.max_body_mb))
            return FramesResponse(frames, manager.client, stream=stream)

        app.post(path)(respond)

    for path in JSON_ROUTES:
        add_json_route(path)
    add_realtime(app, manager)
    add_encoder_routes(app, manager)
    add_playground(app)

    @app.post("/media")
    async def upload(request: Request) -> Response:
        data = await read_body(request, manager.args.max_media_mb, "--max-media-mb")
        return json_response({"url": await manager.media.reader.store.put(data)})

    @app.post("/v1/audio/transcriptions")
    @app.post("/v1/audio/translations")
    async def transcriptions(request: Request) -> Response:
        if manager.transcriber is None:
            raise manager.media.unsupported("audio, so it can't transcribe or translate", "model")
        fields, file = await read_upload(request, manager.args.max_upload_mb)
        try:
            body = parse(TranscriptionRequest, msgspec.json.encode(fields))
        except BaseException:
            file.close()
            raise
        translate = request.url.path.endswith("translations")
        frames = transcription(manager, manager.transcriber, body, file, translate=translate)
        return FramesResponse(frames, manager.client, stream=body.stream)

    @app.get("/v1/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": [model_card]})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        return json_response(model_card)  # any name reaches the one model

    @app.get("/health")
    async def health() -> Response:
        manager.client.check_open()
        return Response()

    @app.get("/health_generate")
    async def health_generate() -> Response:
        return FramesResponse(info.one_token(manager), manager.client, stream=False)

    @app.get("/get_model_info")
    @app.get("/model_info")
    async def model_info() -> Response:
        return json_response(info.model_info(manager))

    @app.get("/get_server_info")
    @app.get("/server_info")
    async def server_info() -> Response:
        return json_response(info.server_info(manager))

    @app.get("/get_load")
    async def load() -> Response:
        return json_response([{"dp_rank": 0, **manager.client.load()}])

    @app.api_route("/flush_cache", methods=["GET", "POST"])
    async def flush_cache() -> Response:
        await manager.flush_caches()
        return PlainTextResponse("The caches are empty, but for what running requests use.\n")

    async def report(request: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            error = RequestError(f"{request.method} {request.url.path}: {error.detail}.", status=error.status_code)
        return error_response(as_request_error(error))

    for kind in (RequestError, HTTPException, Exception):
        app.add_exception_handler(kind, report)
    return app
