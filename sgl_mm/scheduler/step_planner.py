"""Decides which requests run, and which of their tokens go into the next step."""

import math
from bisect import insort
from collections.abc import Sequence
from operator import attrgetter

from sgl_mm.runner.plan import Capacity, Chunk, StepPlan
from sgl_mm.scheduler.admission import prefix_is_coming, rank
from sgl_mm.scheduler.encode_jobs import EncodeJobs
from sgl_mm.scheduler.encoder_planner import EncoderPlanner
from sgl_mm.scheduler.kv_manager import KVManager
from sgl_mm.scheduler.request import Request
from sgl_mm.scheduler.totals import Totals
from sgl_mm.server_args import ServerArgs

# Slots left free for each running request when another is admitted, so that it is not retracted at once.
GROWTH_HEADROOM = 8
# A request that lacks fewer tokens than this is taken for a stream: a grammar forces several at once.
STREAM_TOKENS = 16
# Drafted tokens in a step. They are cheap only while it waits for memory, which ends at about this many rows.
SPECULATIVE_ROWS = 12
# A prompt with more steps' worth of tokens left goes last in every other step, or it would shut new requests out.
LONG_PROMPT_STEPS = 4
_by_arrival = attrgetter("arrival")


class StepPlanner:
    def __init__(
        self,
        args: ServerArgs,
        capacity: Capacity,
        kv: KVManager,
        encoder: EncoderPlanner,
        jobs: EncodeJobs,
        totals: Totals,
    ) -> None:
        self._args, self._kv, self._encoder, self._jobs, self._totals = args, kv, encoder, jobs, totals
        self._budgets, self._short_length = capacity.budgets, capacity.short_length or capacity.context_length
        self.waiting: list[Request] = []  # both oldest first
        self.running: list[Request] = []
        self.closed_streams: list[bytes] = []
        self._long_prompts_yield = False

    def plan(self, in_flight: Sequence[StepPlan]) -> StepPlan | None:
        if self._budgets.overlaps and in_flight and any(map(self._needs_its_token, in_flight[-1].chunks)):
            return None  # else such a request would be left out of every other step
        chunks: list[Chunk] = []
        has_room, budget = self._make_room(may_retract=not in_flight), self._budgets.step_tokens
        first, last = self._take_turns() if has_room else ([], [])
        # In a pipeline each step takes its share of the streams, so that every stage has work.
        most_streams = -(-len(self.running) // self._budgets.stages)
        for request in first:
            if len(chunks) < most_streams or request.num_unscheduled >= STREAM_TOKENS:
                budget -= self._schedule(request, budget, chunks)
        export = self._jobs.plan()
        if has_room:
            budget = self._admit(budget, chunks)
        for request in last:
            budget -= self._schedule(request, budget, chunks)
        chunks.sort(key=lambda chunk: chunk.adapter or "")  # neighbouring rows read their adapter once
        plan, self.closed_streams = StepPlan(chunks, *self._encoder.take_step(), export, self.closed_streams), []
        return plan if plan.chunks or plan.encode or plan.evict or plan.export or plan.closed_streams else None

    def follow_length(self, request: Request) -> None:
        """A request that crosses the model's short length, either way, computes all its tokens anew."""
        if request.is_long != (request.num_known > self._short_length):
            if request.node:
                self._retract(request)
            request.is_long = not request.is_long

    def _spare_room(self) -> int:
        """Slots left once every running request has one for each token that it knows."""
        return self._kv.available - sum(request.num_unscheduled for request in self.running)

    def _make_room(self, *, may_retract: bool) -> bool:
        """Retract the youngest requests until the rest fit. False if steps in flight must end first."""
        while self._spare_room() < 0:
            if not may_retract:
                return False
            self._retract(self.running[-1])
        return True

    def _retract(self, request: Request) -> None:
        self.running.remove(request)
        self._encoder.release(request)
        self._kv.detach(request)
        insort(self.waiting, request, key=_by_arrival)
        self._totals.retractions += 1

    def _take_turns(self) -> tuple[list[Request], list[Request]]:
        """The running requests that go before the waiting ones, and those that go after."""
        self._long_prompts_yield = not self._long_prompts_yield
        long = (
            LONG_PROMPT_STEPS * max(self._budgets.step_tokens, STREAM_TOKENS) if self._long_prompts_yield else math.inf
        )
        # Streams first: they need few tokens each, and someone is watching them.
        ordered = sorted(self.running, key=lambda request: min(request.num_unscheduled, STREAM_TOKENS))
        return [r for r in ordered if r.num_unscheduled <= long], [r for r in ordered if r.num_unscheduled > long]

    def _admit(self, budget: int, chunks: list[Chunk]) -> int:
        """Returns what is left of the budget."""

        def is_full() -> bool:
            return budget == 0 or len(self.running) >= self._args.max_running_requests

        for request, cached in [] if is_full() else rank(self.waiting, self._kv):
            if request.awaits_guidance or (self._kv.reuse_prefixes and prefix_is_coming(request, cached, self.running)):
                continue
            if not self._kv.has_cross_room(request):
                break
            self._kv.attach(request)
            if request.num_unscheduled + GROWTH_HEADROOM * len(self.running) > self._spare_room():
                self._kv.detach(request)
                break  # smaller requests behind it would starve it
            if request.cached_tokens is None:
                request.cached_tokens = min(request.num_confirmed, request.prompt_length)  # forced tokens follow it
                self._totals.prompt_tokens += request.prompt_length
                self._totals.cached_tokens += request.cached_tokens
            self.waiting.remove(request)
            insort(self.running, request, key=_by_arrival)
            budget -= self._schedule(request, budget, chunks)
            if is_full():
                break
        return budget

    def _schedule(self, request: Request, budget: int, chunks: list[Chunk]) -> int:
        """Add the request's next tokens to the step, and return how many."""
        start = request.num_scheduled
        if budget and self._may_run_ahead(request):
            self._kv.allocate(request, 1)
            request.steps_in_flight += 1
            chunks.append(request.take_pending_chunk())
            return 1
        stop = start if request.awaits_guidance else min(request.num_known, start + budget)
        if stop > start and (request.items or request.unprojected):
            stop = self._encoder.reach(request, stop, is_oldest=request is self.running[0])
        if stop <= start:
            return 0
        draft = self._draft(request, budget - (stop - start)) if stop == request.num_known else []
        self._kv.allocate(request, stop - start + len(draft))
        request.steps_in_flight += 1
        chunks.append(request.take_chunk(start, draft))
        return stop - start + len(draft)

    def _needs_its_token(self, chunk: Chunk) -> bool:
        """Whether the host must see this draw before it can plan the request's next."""
        guided = chunk.draw and (chunk.draw.allowed is not None or chunk.sampling.model_rules)
        return bool(guided or (chunk.draw and self._args.speculative_algorithm))

    def _may_run_ahead(self, request: Request) -> bool:
        """Whether its next token is being drawn, is not its last, and can be computed without being known."""
        return (
            self._budgets.overlaps
            and request.steps_in_flight > 0
            and request.num_scheduled == request.num_known
            and request.num_generated + 1 < request.sampling.max_new_tokens
            and (request.is_long or request.num_known < self._short_length)
            and self._spare_room() > 0
        )

    def _draft(self, request: Request, budget: int) -> list[int]:
        """A guess takes only what nobody else needs: of the step's tokens, and of the pool."""
        if not self._args.speculative_algorithm:
            return []
        share = min(budget, SPECULATIVE_ROWS) // len(self.running)
        share = min(share, self._args.speculative_num_draft_tokens, self._spare_room()) if share else 0
        return request.draft(share if request.is_long else min(share, self._short_length - request.num_known))
