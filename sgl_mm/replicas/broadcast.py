"""Routes that concern every replica, and how their replies become one."""

import asyncio
from collections.abc import Callable, Iterable
from typing import Any

import msgspec
from prometheus_client import Metric, generate_latest
from prometheus_client.parser import text_string_to_metric_families
from ray.serve.handle import DeploymentHandle
from starlette.datastructures import MutableHeaders
from starlette.types import Send

from sgl_mm.replicas.messages import Call
from sgl_mm.replicas.tunnel import RAY_ERRORS, REPLICA_HEADER, no_replica

Bodies = dict[str, bytes]  # by replica


def _any(bodies: Bodies) -> bytes:
    return next(iter(bodies.values()))


def _aborted(bodies: Bodies) -> bytes:
    return msgspec.json.encode({"aborted": sum(msgspec.json.decode(body)["aborted"] for body in bodies.values())})


def _loads(bodies: Bodies) -> bytes:
    loads = [msgspec.json.decode(body)[0] | {"replica": name} for name, body in bodies.items()]
    return msgspec.json.encode([load | {"dp_rank": rank} for rank, load in enumerate(loads)])


class _LabelledMetrics:
    def __init__(self, bodies: Bodies) -> None:
        self._bodies = bodies

    def collect(self) -> Iterable[Metric]:
        families: dict[str, Metric] = {}
        for name, body in self._bodies.items():
            for family in text_string_to_metric_families(body.decode()):
                labelled = [sample._replace(labels=sample.labels | {"replica": name}) for sample in family.samples]
                family.samples = []
                families.setdefault(family.name, family).samples += labelled
        return families.values()


MERGERS: dict[str, Callable[[Bodies], bytes]] = {
    "/flush_cache": _any,
    "/media": _any,
    "/abort_request": _aborted,
    "/get_load": _loads,
    "/metrics": lambda bodies: generate_latest(_LabelledMetrics(bodies)),
}


async def broadcast(replicas: DeploymentHandle[Any], call: Call, own: Bodies, send: Send) -> None:
    """`own` is the ingress's part. A replica that has stopped is left out: its successor starts empty."""
    del MutableHeaders(scope=call.scope)["accept"]  # so that metrics come in the format that we merge
    try:
        results = await replicas.broadcast("answer", call).results_async(return_exceptions=True)
    except RAY_ERRORS as error:
        raise no_replica() from error
    answers = dict(sorted(result for result in results if not isinstance(result, BaseException)))
    answers = {name: messages for name, messages in answers.items() if messages[0]["status"] != 503}
    if not answers:
        raise no_replica()
    bodies = {name: b"".join(part.get("body", b"") for part in messages) for name, messages in answers.items()}
    worst = max(answers, key=lambda name: answers[name][0]["status"])
    start, body = answers[worst][0], bodies[worst]
    if start["status"] == 200:
        body = await asyncio.to_thread(MERGERS[call.scope["path"]], bodies | own)
    MutableHeaders(scope=start).update({"content-length": str(len(body)), REPLICA_HEADER: ", ".join(answers)})
    await send(start)
    await send({"type": "http.response.body", "body": body})
