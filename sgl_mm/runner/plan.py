"""What the scheduler and the runner exchange. It is all serialisable, and the runner keeps no state per request."""

from typing import Protocol

import msgspec
import numpy as np

from sgl_mm.multimodal.items import CrossRun, MultimodalDataItem, Placement
from sgl_mm.sampling_params import SamplingParams, Token


class Capacity(msgspec.Struct, frozen=True):
    """What a loaded model can take."""

    kv_slots: int
    context_length: int
    vocab_size: int
    width: int  # of an embedding
    cross_slots: int = 0
    short_length: int | None = None  # in a longer sequence every token has other keys, as with LongRoPE

    @property
    def embedding_row_bytes(self) -> int:
        return 4 * self.width


class Draw(msgspec.Struct, frozen=True):
    """Asks for the token that follows a chunk."""

    num_generated: int
    history: list[int]  # the prompt and the reply so far; empty unless a penalty or a rule needs them
    allowed: bytes | None = None  # under a grammar: a bit for each token, lowest first
    draft: list[int] = []  # the chunk's last tokens, which are only guessed: there is a draw before each, too


class Chunk(msgspec.Struct, frozen=True):
    """Consecutive tokens of one request."""

    request_id: int
    start: int
    input_ids: list[int]
    slots: bytes  # int32, for every position from 0 to the chunk's end
    placements: list[Placement]
    sampling: SamplingParams
    logits_from: int  # logits are taken from this position on: one row per target, then one for the draw
    targets: list[int]  # tokens that are known already, and whose logprobs are wanted
    draw: Draw | None
    adapter: str | None = None
    positions: np.ndarray | None = None  # [tokens, 3], where they are not just start:stop
    is_long: bool = False  # the whole sequence is past `Capacity.short_length`
    cross_slots: bytes = b""  # int32, in the cross-KV pool
    cross_runs: list[CrossRun] = []  # which of them each token sees
    cross_placements: list[Placement] = []  # rows to project into those slots first
    attention_maps: bool = False
    pools: bool = False

    @property
    def stop(self) -> int:
        return self.start + len(self.input_ids)

    @property
    def num_logits(self) -> int:
        return len(self.targets) + (0 if self.draw is None else 1 + len(self.draw.draft))


class StepPlan(msgspec.Struct, frozen=True):
    chunks: list[Chunk]
    encode: list[MultimodalDataItem]  # with their features
    evict: list[bytes]  # embeddings to drop first


class ChunkResult(msgspec.Struct, frozen=True):
    scored: list[Token] = []
    drawn: Token | None = None
    error: str | None = None
    attention_maps: np.ndarray | None = None
    pooled: np.ndarray | None = None  # the last token's final state, of length 1
    accepted: list[Token] = []  # the draws before `drawn`, which all came out as the draft has them


class StepResult(msgspec.Struct, frozen=True):
    chunks: list[ChunkResult]
    failed_items: dict[bytes, str] = {}  # with causes; the results of chunks that use them mean nothing


class Runner(Protocol):
    def submit(self, plan: StepPlan) -> None: ...

    def collect(self) -> StepResult: ...
