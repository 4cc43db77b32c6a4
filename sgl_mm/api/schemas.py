"""The bodies of OpenAI's routes. Unknown fields pass, unless they are known to change the answer."""

from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, StrictInt, ValidationError, model_validator

from sgl_mm.errors import RequestError

T = TypeVar("T")
MAX_TOP_LOGPROBS = 20
OneOrMany = Annotated[list[T], BeforeValidator(lambda value: value if isinstance(value, list) else [value])]


class _UnsupportedError(ValueError):
    def __init__(self, name: str) -> None:
        super().__init__("this field would change the answer, and is not supported")
        self.name = name


class Schema(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)
    # Fields of OpenAI's and of other servers that we don't implement, each with the values that ask for nothing.
    unsupported: ClassVar[dict[str, tuple[Any, ...]]] = {}

    @model_validator(mode="before")
    @classmethod
    def _screen(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        fields = {name: value for name, value in fields.items() if value is not None}  # null means unset
        for name in fields.keys() & cls.unsupported.keys():
            if fields[name] not in ([], "", *cls.unsupported[name]):
                raise _UnsupportedError(name)
        return fields


class StreamOptions(Schema):
    include_usage: bool = False


_PEERS_FIELDS = """
    allowed_token_ids bad_words custom_logit_processor ebnf grammar guided_choice guided_grammar guided_json
    guided_regex json_schema logits_processors lora_path max_new_tokens n_predict prompt_embeds
    prompt_logprobs regex sampling_params stop_regex structural_tag structured_outputs truncate_prompt_tokens
"""


class GenerationRequest(Schema):
    unsupported = {
        **dict.fromkeys(_PEERS_FIELDS.split(), ()),
        **dict.fromkeys(("best_of", "length_penalty", "num_beams", "repeat_penalty", "typical_p"), (1,)),
        **dict.fromkeys(("dry_multiplier", "mirostat", "no_repeat_ngram_size", "use_beam_search"), (0,)),
        "media_io_kwargs": ({},),
        "response_format": ({"type": "text"},),
    }

    model: str = ""
    max_tokens: int | None = Field(None, ge=0)
    min_tokens: int = Field(0, ge=0)
    n: int = Field(1, ge=1, le=128)
    seed: int | None = None
    temperature: float | None = Field(None, ge=0, le=1000)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1, lt=2**31)
    min_p: float | None = Field(None, ge=0, le=1)
    frequency_penalty: float = Field(0, ge=-2, le=2)
    presence_penalty: float = Field(0, ge=-2, le=2)
    repetition_penalty: float | None = Field(None, ge=0.001, le=1000)
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] = {}
    stop: OneOrMany[Annotated[str, Field(max_length=1024)]] = Field([], max_length=64)
    stop_token_ids: list[int] = []
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    no_stop_trim: bool = False  # SGLang's name for the same
    skip_special_tokens: bool = True
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    cache_salt: str | None = None
    return_token_ids: bool = False


class Link(Schema):
    model_config = ConfigDict(extra="allow")  # settings of this medium

    url: str
    detail: Literal["auto", "low", "high", "original"] = "auto"


class InputAudio(Schema):
    data: str  # its `format` is not needed: the bytes decide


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
    video: str | list[str] | None = None
    input_audio: InputAudio | None = None
    image_embeds: str | None = None
    audio_embeds: str | None = None


def _as_parts(content: Any) -> Any:
    parts = content if isinstance(content, list) else [content]
    return [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]


class Message(Schema):
    unsupported = dict.fromkeys(("audio", "function_call", "images", "tool_calls"), ())

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[list[ContentPart], BeforeValidator(_as_parts)] = []
    name: str | None = None
    tool_call_id: str | None = None


class ChatRequest(GenerationRequest):
    unsupported = {
        **GenerationRequest.unsupported,
        **dict.fromkeys(("audio", "chat_template", "documents", "functions", "tools", "web_search_options"), ()),
        **dict.fromkeys(("function_call", "tool_choice"), ("none", "auto")),
        **dict.fromkeys(("add_special_tokens", "echo"), (False,)),
        "modalities": (["text"],),
    }

    messages: list[Message] = Field(min_length=1)
    max_completion_tokens: int | None = Field(None, ge=0)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_TOP_LOGPROBS)
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = {}
    mm_processor_kwargs: dict[str, Any] = {}


class CompletionRequest(GenerationRequest):
    unsupported = {**GenerationRequest.unsupported, "suffix": ()}

    prompt: str | list[StrictInt] | list[str] | list[list[StrictInt]]
    echo: bool = False
    logprobs: int | None = Field(None, ge=0, le=MAX_TOP_LOGPROBS)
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

    input: str | list[StrictInt] | list[str] | list[list[StrictInt]] | list[EmbeddingInput] | None = None
    messages: list[Message] = []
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

    language: str | None = None
    to_language: str | None = None
    prompt: str = ""
    response_format: Literal["json", "text", "srt", "vtt", "verbose_json"] = "json"
    temperature: float = Field(0, ge=0, le=2)
    seed: int | None = None
    stream: bool = False
    timestamp_granularities: list[Literal["word", "segment"]] = []
    max_line_width: int = Field(42, ge=8, le=1000)
    max_line_count: int = Field(2, ge=1, le=10)
    max_cue_seconds: float = Field(7, ge=2, le=60)
    cache_salt: str | None = None


S = TypeVar("S", bound=Schema)


def parse(schema: type[S], body: bytes) -> S:
    try:
        return schema.model_validate_json(body)
    except ValidationError as invalid:
        error = invalid.errors(include_input=False)[0]
        # A union's failure ends with the name of its first member, which is no field.
        steps = [step for step in error["loc"] if step not in ("str", "[key]")]
        if isinstance(cause := error.get("ctx", {}).get("error"), _UnsupportedError):
            steps.append(cause.name)
        param = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in steps).lstrip(".")
        problem = str(cause) if isinstance(cause, _UnsupportedError) else error["msg"]
        raise RequestError(f"{param or 'The body'}: {problem}.", param=param or None) from None
