"""Jobs that want an item's embedding and no tokens. They share the encoder's budget and its cache with requests."""

from collections import deque
from dataclasses import dataclass, field
from itertools import islice

from sgl_mm.ipc.messages import Encode, Failure, Output
from sgl_mm.multimodal.items import MultimodalDataItem
from sgl_mm.runner.plan import StepPlan, StepResult
from sgl_mm.scheduler.encoder_planner import EncoderPlanner

LOOKED_AT = 128  # of the oldest jobs, which bounds a step's cost and the features that wait here


@dataclass(eq=False)
class _Job:
    id: int
    item: MultimodalDataItem
    pinned: list[MultimodalDataItem] = field(default_factory=list)  # its item, while a step exports it


class EncodeJobs:
    def __init__(self, planner: EncoderPlanner) -> None:
        self._planner = planner
        self._waiting: dict[int, _Job] = {}
        self._in_flight: deque[list[_Job]] = deque()  # by step

    def __len__(self) -> int:
        return len(self._waiting) + sum(map(len, self._in_flight))

    def add(self, message: Encode) -> None:
        self._waiting[message.request_id] = _Job(message.request_id, message.item)

    def abort(self, request_id: int) -> None:
        if job := self._waiting.pop(request_id, None):
            self._planner.release(job)

    def plan(self) -> list[bytes]:
        """The embeddings that the step exports. If there are any, `complete` must follow."""
        oldest = list(islice(self._waiting.values(), LOOKED_AT))
        jobs = [job for job in oldest if self._planner.obtain(job.item, job, is_oldest=job is oldest[0])]
        if jobs:
            self._in_flight.append([self._waiting.pop(job.id) for job in jobs])
        return [job.item.digest for job in jobs]

    def complete(self, plan: StepPlan, result: StepResult) -> list[Output]:
        outputs = []
        for job in self._in_flight.popleft() if plan.export else ():
            self._planner.release(job)
            if (cause := result.failed_items.get(job.item.digest)) is None:
                outputs.append(Output(job.id, finish_reason="stop", embedding=result.exported[job.item.digest]))
            else:
                outputs.append(Output(job.id, failure=Failure.of_encoder(cause)))
        return outputs
