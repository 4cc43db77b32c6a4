"""The bodies of OpenAI's routes. Unknown fields pass, unless they are known to change the answer."""
# ruff: noqa: RUF012  # pydantic copies defaults

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ConfigDict, Field, StrictInt

from sgl_mm.api.tools.schemas import Tool, ToolCall, ToolChoice
from sgl_mm.api.validation import Many
from sgl_mm.api.validation import OneOrMany as OneOrMany
from sgl_mm.api.validation import Schema as Schema
from sgl_mm.api.validation import parse as parse

MAX_TOP_LOGPROBS = 20


class StreamOptions(Schema):
    include_usage: bool = False


def _or_none(value: Any) -> Any:
    """Clients write an empty list or string for a field that they don't use."""
    return None if value in ([], "") else value


def _or_unset(value: Any) -> Any:
    return _or_none(value) or {}


JsonSchema = dict[str, Any] | str
_Text = Annotated[str | None, BeforeValidator(_or_none)]


class ResponseFormat(Schema):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: dict[str, Any] = {}
    bare_schema: dict[str, Any] | None = Field(default=None, alias="schema")  # llama.cpp's spelling


class StructuredOutputs(Schema):
    """vLLM's."""

    unsupported = dict.fromkeys(("structural_tag", "whitespace_pattern"), ())

    schema_given: JsonSchema | None = Field(default=None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: Many[str] | None = None
    grammar: str | None = None


_PEERS_FIELDS = """
    allowed_token_ids bad_words custom_logit_processor guided_whitespace_pattern logits_processors
    max_new_tokens n_predict prompt_embeds prompt_logprobs sampling_params stop_regex structural_tag
    truncate_prompt_tokens
"""


class GenerationRequest(Schema):
    unsupported = {
        **dict.fromkeys(_PEERS_FIELDS.split(), ()),
        **dict.fromkeys(("best_of", "length_penalty", "num_beams", "repeat_penalty", "typical_p"), (1,)),
        **dict.fromkeys(("dry_multiplier", "mirostat", "no_repeat_ngram_size", "use_beam_search"), (0,)),
        "media_io_kwargs": ({},),
    }

    model: str = ""
    lora_path: _Text = None
    max_tokens: int | None = Field(default=None, ge=0)
    min_tokens: int = Field(default=0, ge=0)
    n: int = Field(default=1, ge=1, le=128)
    seed: int | None = None
    temperature: float | None = Field(default=None, ge=0, le=1000)
    top_p: float | None = Field(default=None, ge=0, le=1)
    top_k: int | None = Field(default=None, ge=-1, lt=2**31)
    min_p: float | None = Field(default=None, ge=0, le=1)
    frequency_penalty: float = Field(default=0, ge=-2, le=2)
    presence_penalty: float = Field(default=0, ge=-2, le=2)
    repetition_penalty: float | None = Field(default=None, ge=0.001, le=1000)
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] = {}
    stop: OneOrMany[Annotated[str, Field(max_length=1024)]] = Field(default=[], max_length=64)
    stop_token_ids: Many[int] = []
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    no_stop_trim: bool = False  # SGLang's name for the same
    skip_special_tokens: bool = True
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    cache_salt: str | None = None
    return_token_ids: bool = False
    # At most one of these may be given.
    response_format: Annotated[ResponseFormat, BeforeValidator(_or_unset)] = ResponseFormat()
    structured_outputs: Annotated[StructuredOutputs, BeforeValidator(_or_unset)] = StructuredOutputs()
    json_schema: Annotated[JsonSchema | None, BeforeValidator(_or_none)] = None
    guided_json: Annotated[JsonSchema | None, BeforeValidator(_or_none)] = None
    guided_choice: Annotated[Many[str] | None, BeforeValidator(_or_none)] = None
    regex: _Text = None
    guided_regex: _Text = None
    ebnf: _Text = None
    grammar: _Text = None
    guided_grammar: _Text = None


class Link(Schema):
    model_config = ConfigDict(extra="allow")  # settings of this medium

    url: str
    detail: Literal["auto", "low", "high", "original"] = "auto"


class InputAudio(Schema):
    data: str  # its `format` is not needed: the bytes decide


class Document(Schema):
    model_config = ConfigDict(extra="allow")  # which pages, and the settings of their images

    file_data: str | None = None
    file_url: str | None = None
    file_id: str | None = None  # what /media gave, or any other URL
    detail: Literal["auto", "low", "high", "original"] = "auto"


def _as_url(value: Any) -> Any:
    return {"url": value} if isinstance(value, str) else value


class ContentPart(Schema):
    """Its content is in the field that `type` names."""

    model_config = ConfigDict(extra="allow")

    type: str
    text: str | None = None
    refusal: str | None = None
    image_url: Annotated[Link | None, BeforeValidator(_as_url)] = None
    video_url: Annotated[Link | None, BeforeValidator(_as_url)] = None
    audio_url: Annotated[Link | None, BeforeValidator(_as_url)] = None
    video: str | Many[str] | None = None
    input_audio: InputAudio | None = None
    image_embeds: str | None = None
    audio_embeds: str | None = None
    file: Document | None = None


class HeldPart(ContentPart):
    """A medium that the server has preprocessed already. No JSON makes one."""

    type: str = "held"
    medium: Any


def _as_parts(content: Any) -> Any:
    parts = content if isinstance(content, list) else [content]
    return [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]


class Message(Schema):
    unsupported = dict.fromkeys(("audio", "function_call", "images"), ())

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[Many[ContentPart], BeforeValidator(_as_parts)] = []
    name: str | None = None
    tool_call_id: str | None = None
    tool_calls: Many[ToolCall] = []


class ChatOptions(Schema):
    """How messages become a prompt."""

    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = {}
    mm_processor_kwargs: dict[str, Any] = {}
    tools: Many[Tool] = []

    @property
    def shown_tools(self) -> list[Tool]:
        return self.tools


class ChatRequest(GenerationRequest, ChatOptions):
    unsupported = {
        **GenerationRequest.unsupported,
        **dict.fromkeys(("audio", "chat_template", "documents", "functions", "web_search_options"), ()),
        "function_call": ("none", "auto"),
        **dict.fromkeys(("add_special_tokens", "echo"), (False,)),
        "modalities": (["text"],),
    }

    messages: Many[Message] = Field(min_length=1)
    max_completion_tokens: int | None = Field(default=None, ge=0)
    logprobs: bool = False
    top_logprobs: int = Field(default=0, ge=0, le=MAX_TOP_LOGPROBS)
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True

    @property
    def shown_tools(self) -> list[Tool]:
        """A model that is shown tools may write a call, whatever it is told."""
        return [] if self.tool_choice == "none" else self.tools


class CompletionRequest(GenerationRequest):
    unsupported = {**GenerationRequest.unsupported, "suffix": ()}

    prompt: str | Many[StrictInt] | Many[str] | Many[Many[StrictInt]]
    echo: bool = False
    logprobs: int | None = Field(default=None, ge=0, le=MAX_TOP_LOGPROBS)
    add_special_tokens: bool = True


class EmbeddingInput(Schema):
    text: str | None = None
    image: str | None = None
    video: str | None = None
    audio: str | None = None


class EmbeddingRequest(Schema):
    unsupported = {
        **dict.fromkeys(("chat_template", "truncate_prompt_tokens"), ()),
        **dict.fromkeys(("normalize", "use_activation"), (True,)),
        "continue_final_message": (False,),
        "embed_dtype": ("float32",),
    }

    model: str = ""
    input: str | Many[StrictInt] | Many[str] | Many[Many[StrictInt]] | Many[EmbeddingInput] | None = None
    messages: Many[Message] = []
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    add_special_tokens: bool = True
    add_generation_prompt: bool | None = None
    chat_template_kwargs: dict[str, Any] = {}
    mm_processor_kwargs: dict[str, Any] = {}
    cache_salt: str | None = None


def as_batch(prompts: Any) -> list[Any]:
    """A list of token ids is one prompt."""
    return prompts if isinstance(prompts, list) and prompts and not isinstance(prompts[0], int) else [prompts]


class TranscriptionRequest(Schema):
    """The fields of the form, but for its file."""

    unsupported = {
        **dict.fromkeys(("hotwords", "include", "keywords", "known_speaker_names", "known_speaker_references"), ()),
        **dict.fromkeys(("languages", "max_completion_tokens", "min_p", "top_k"), ()),
        **dict.fromkeys(("beam_size", "repetition_penalty", "top_p"), ("1", "1.0")),
        **dict.fromkeys(("frequency_penalty", "presence_penalty"), ("0", "0.0")),
        "chunking_strategy": ("auto",),
    }

    model: str = ""
    language: str | None = None
    to_language: str | None = None
    prompt: str = ""
    response_format: Literal["json", "text", "srt", "vtt", "verbose_json"] = "json"
    temperature: float = Field(default=0, ge=0, le=2)
    seed: int | None = None
    stream: bool = False
    timestamp_granularities: Many[Literal["word", "segment"]] = []
    max_line_width: int = Field(default=42, ge=8, le=1000)
    max_line_count: int = Field(default=2, ge=1, le=10)
    max_cue_seconds: float = Field(default=7, ge=2, le=60)
    cache_salt: str | None = None
