"""Plans steps and takes their results. Several steps may be in flight; they complete in order."""

import math
import time
from bisect import insort
from collections import deque
from collections.abc import Callable
from operator import attrgetter

from sgl_mm.grammar.messages import Call, Forget, Guidance
from sgl_mm.ipc.messages import Failure, Generate, Output, SchedulerStats
from sgl_mm.multimodal.items import MultimodalInputs
from sgl_mm.runner.plan import Capacity, Chunk, ChunkResult, Runner, StepPlan, StepResult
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


class Scheduler:
    def __init__(self, args: ServerArgs, capacity: Capacity, clock: Callable[[], float] = time.monotonic) -> None:
        self.budgets = budgets = capacity.budgets
        self.kv = KVManager(capacity.kv_slots, capacity.cross_slots, reuse_prefixes=not args.disable_radix_cache)
        self.encoder = EncoderPlanner(
            budgets.encoder_tokens,
            budgets.embedding_bytes,
            capacity.embedding_row_bytes,
            is_remote=bool(args.encoder_urls),
        )
        self.encode_jobs, self._totals = EncodeJobs(self.encoder), Totals()
        self._closed_streams: list[bytes] = []
        self.waiting: list[Request] = []  # both oldest first
        self.running: list[Request] = []
        self.num_retractions, self._long_prompts_yield = 0, False
        self._args, self._context_length, self._clock = args, capacity.context_length, clock
        self._kv_slots = capacity.kv_slots
        self._short_length = capacity.short_length or capacity.context_length
        self._requests: dict[int, Request] = {}  # until they hold nothing
        self._in_flight: deque[StepPlan] = deque()
        self._outputs: list[Output] = []
        self._grammar_calls: list[Call] = []

    @property
    def is_idle(self) -> bool:
        return not (self._requests or self._in_flight or self.encode_jobs)

    @property
    def has_steps_in_flight(self) -> bool:
        return bool(self._in_flight)

    def add(self, message: Generate) -> None:
        request = Request(message, self._clock())
        if not 0 < request.num_known <= self._context_length - request.sampling.max_new_tokens:
            reason = f"The request needs a prompt, and at most {self._context_length} tokens in all."
        elif request.cross_length > self.kv.cross_pool.capacity:
            reason = f"The request's media take {request.cross_length} positions, more than --max-cross-tokens."
        else:
            self._requests[request.id] = request
            self.waiting.append(request)
            self._follow_length(request)
            if request.grammar:
                self._grammar_calls.append(request.ask_grammar())
            return
        self._outputs.append(Output(request.id, failure=Failure(400, reason)))

    def abort(self, request_id: int) -> None:
        self.encode_jobs.abort(request_id)
        if (request := self._requests.get(request_id)) and not request.ended:
            self._end(request)

    def append(self, request_id: int, input_ids: list[int], media: MultimodalInputs) -> None:
        """Give a request more input, between its steps."""
        request = self._between_steps(request_id)
        if request.num_known + len(input_ids) + request.sampling.max_new_tokens > self._context_length:
            raise ValueError("the request would outgrow the context")
        request.append(input_ids, media)
        self._follow_length(request)

    def roll_back(self, request_id: int, length: int) -> None:
        """Make a request continue from its first `length` tokens, between its steps."""
        request = self._between_steps(request_id)
        request.forget_from(length)
        self.encoder.release(request)
        if request.node:
            self.kv.truncate(request, min(request.num_confirmed, request.logits_from))
        self._follow_length(request)

    def close_stream(self, stream: bytes) -> None:
        self._closed_streams.append(stream)

    def take_grammar_calls(self) -> list[Call]:
        calls, self._grammar_calls = self._grammar_calls, []
        return calls

    def guide(self, guidance: Guidance) -> None:
        """Take the answer to a grammar call. Until it comes, its request is in no step."""
        request = self._requests[guidance.request_id]
        assert request.grammar
        if guidance.error:
            param = request.grammar.param
            self._fail(request, Failure(400, f"{param} {guidance.error}", param))
        else:
            request.follow(guidance)
            self._follow_length(request)

    def flush(self) -> None:
        """Empty the caches of all that no request holds."""
        self.kv.flush()
        self.encoder.cache.flush()

    def plan(self) -> StepPlan | None:
        """The next step; None if nothing can be done before a message arrives or a step completes."""
        if self.budgets.overlaps and self._in_flight and any(map(self._needs_its_token, self._in_flight[-1].chunks)):
            return None  # else such a request would be left out of every other step
        chunks: list[Chunk] = []
        has_room, budget = self._make_room(), self.budgets.step_tokens
        first, last = self._take_turns() if has_room else ([], [])
        # In a pipeline each step takes its share of the streams, so that every stage has work.
        most_streams = -(-len(self.running) // self.budgets.stages)
        for request in first:
            if len(chunks) < most_streams or request.num_unscheduled >= STREAM_TOKENS:
                budget -= self._schedule(request, budget, chunks)
        export = self.encode_jobs.plan()
        if has_room:
            budget = self._admit(budget, chunks)
        for request in last:
            budget -= self._schedule(request, budget, chunks)
        chunks.sort(key=lambda chunk: chunk.adapter or "")  # neighbouring rows read their adapter once
        plan, self._closed_streams = StepPlan(chunks, *self.encoder.take_step(), export, self._closed_streams), []
        if not (plan.chunks or plan.encode or plan.evict or plan.export or plan.closed_streams):
            return None
        self._in_flight.append(plan)
        return plan

    def run(self, plan: StepPlan | None, runner: Runner) -> bool:
        """Start the planned step, and complete the oldest unless the next may overlap it. False if there was none."""
        if plan:
            runner.submit(plan)
        if not self._in_flight:
            return False
        if not plan or len(self._in_flight) >= self.budgets.stages + self.budgets.overlaps:
            self.complete(runner.collect())
        return True

    def complete(self, result: StepResult) -> None:
        """Take the result of the oldest step in flight."""
        plan = self._in_flight.popleft()
        for digest, cause in result.failed_items.items():
            for request in [r for r in self.running if any(item.digest == digest for item in r.pinned)]:
                self._fail(request, Failure(500, f"The encoder failed: {cause}"))
        self._outputs += self.encode_jobs.complete(plan, result)
        self._totals.count_encoding(plan, result)
        self.encoder.complete_step(plan.encode, result.failed_items)
        for chunk, outcome in zip(plan.chunks, result.chunks, strict=True):
            request = self._requests[chunk.request_id]
            request.steps_in_flight -= 1
            if request.ended:
                self._forget_if_settled(request)
            elif outcome.error is not None:
                self._fail(request, Failure(500, f"The model failed: {outcome.error}"))
            else:
                self._confirm(request, chunk, outcome)

    def take_outputs(self) -> list[Output]:
        outputs, self._outputs = self._outputs, []
        return outputs

    def stats(self) -> SchedulerStats:
        totals, tree = self._totals, self.kv.tree
        return SchedulerStats(
            len(self.running),
            len(self.waiting) + len(self.encode_jobs),
            self._kv_slots - self.kv.available,
            tree.evictable,
            self.encoder.cache.nbytes,
            self.num_retractions,
            totals.prompt_tokens,
            totals.cached_tokens,
            totals.generated_tokens,
            self.encoder.hits,
            self.encoder.misses,
            dict(totals.encoded_items),
            dict(totals.encoder_seconds),
        )

    def audit_idle(self) -> None:
        self.kv.audit_idle()
        self.encoder.audit_idle()

    def _spare_room(self) -> int:
        """Slots left once every running request has one for each token that it knows."""
        return self.kv.available - sum(request.num_unscheduled for request in self.running)

    def _make_room(self) -> bool:
        """Retract the youngest requests until the rest fit. False if steps in flight must end first."""
        while self._spare_room() < 0:
            if self._in_flight:
                return False
            self._retract(self.running[-1])
        return True

    def _retract(self, request: Request) -> None:
        self.running.remove(request)
        self.encoder.release(request)
        self.kv.detach(request)
        insort(self.waiting, request, key=_by_arrival)
        self.num_retractions += 1

    def _follow_length(self, request: Request) -> None:
        """A request that crosses the model's short length, either way, computes all its tokens anew."""
        if request.is_long != (request.num_known > self._short_length):
            if request.node:
                self._retract(request)
            request.is_long = not request.is_long

    def _take_turns(self) -> tuple[list[Request], list[Request]]:
        """The running requests that go before the waiting ones, and those that go after."""
        self._long_prompts_yield = not self._long_prompts_yield
        long = (
            LONG_PROMPT_STEPS * max(self.budgets.step_tokens, STREAM_TOKENS) if self._long_prompts_yield else math.inf
        )
        # Streams first: they need few tokens each, and someone is watching them.
        ordered = sorted(self.running, key=lambda request: min(request.num_unscheduled, STREAM_TOKENS))
        return [r for r in ordered if r.num_unscheduled <= long], [r for r in ordered if r.num_unscheduled > long]

    def _admit(self, budget: int, chunks: list[Chunk]) -> int:
        """Returns what is left of the budget."""

        def is_full() -> bool:
            return budget == 0 or len(self.running) >= self._args.max_running_requests

        for request, cached in [] if is_full() else rank(self.waiting, self.kv):
            if request.awaits_guidance or (self.kv.reuse_prefixes and prefix_is_coming(request, cached, self.running)):
                continue
            if not self.kv.has_cross_room(request):
                break
            self.kv.attach(request)
            if request.num_unscheduled + GROWTH_HEADROOM * len(self.running) > self._spare_room():
                self.kv.detach(request)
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
            self.kv.allocate(request, 1)
            request.steps_in_flight += 1
            chunks.append(request.take_pending_chunk())
            return 1
        stop = start if request.awaits_guidance else min(request.num_known, start + budget)
        if stop > start and (request.items or request.unprojected):
            stop = self.encoder.reach(request, stop, is_oldest=request is self.running[0])
        if stop <= start:
            return 0
        draft = self._draft(request, budget - (stop - start)) if stop == request.num_known else []
        self.kv.allocate(request, stop - start + len(draft))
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
            self.budgets.overlaps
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

    def _confirm(self, request: Request, chunk: Chunk, outcome: ChunkResult) -> None:
        self._outputs += (outputs := request.confirm(chunk, outcome))
        self._totals.generated_tokens += sum(output.token is not None for output in outputs)
        self.encoder.unpin_consumed(request)
        if chunk.draw and chunk.draw.draft:
            self.kv.truncate(request, request.num_confirmed)
        if chunk.start < request.prompt_length:  # others may be waiting for it; the reply is shared at its end
            self.kv.share(request)
        self.kv.free_spare(request)
        if request.finish_reason():
            self._end(request)
            return
        self._follow_length(request)
        if request.awaits_guidance:
            self._grammar_calls.append(request.ask_grammar())

    def _fail(self, request: Request, failure: Failure) -> None:
        self._outputs.append(Output(request.id, failure=failure))
        self._end(request)

    def _end(self, request: Request) -> None:
        (self.running if request.node else self.waiting).remove(request)
        request.ended = True
        if request.grammar:
            self._grammar_calls.append(Forget(request.id))
        self.encoder.release(request)
        self._forget_if_settled(request)

    def _forget_if_settled(self, request: Request) -> None:
        if not request.steps_in_flight:
            del self._requests[request.id]
            if request.node:
                self.kv.detach(request)

    def _between_steps(self, request_id: int) -> Request:
        request = self._requests[request_id]
        if request.steps_in_flight or request.grammar:
            raise ValueError("the request has a step in flight, or a grammar")
        return request
