"""Renders a conversation with the model's own chat template."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from jinja2 import TemplateSyntaxError
from transformers.utils.chat_template_utils import render_jinja_template

from sgl_mm.checkpoint import Checkpoint
from sgl_mm.errors import RequestError, StartupError
from sgl_mm.multimodal.items import Modality
from sgl_mm.multimodal.processor import Processor
from sgl_mm.tokenizer.control_tokens import ControlTokens
from sgl_mm.tokenizer.vocabulary import Vocabulary

_PROBE = "sgl-mm probe"


@dataclass(frozen=True)
class Turn:
    role: str
    content: Sequence[str | Modality]  # a medium's place is marked by its modality
    extras: Mapping[str, Any] = field(default_factory=dict)  # such as `name`


@dataclass(frozen=True)
class Conversation:
    turns: Sequence[Turn]
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    variables: Mapping[str, Any] = field(default_factory=dict)


def read_template(checkpoint: Checkpoint, override: str | None) -> str | None:
    path = Path(override) if override else checkpoint.folder / "chat_template.jinja"
    if path.is_file():
        return path.read_text(encoding="utf-8")
    if override:
        raise StartupError(f"--chat-template names {override}, which is not a file.")
    # The processor's template comes first: the tokenizer's may be for text only.
    config = checkpoint.json("chat_template.json") or checkpoint.json("tokenizer_config.json")
    source = config.get("chat_template")
    if isinstance(source, list):
        return next((entry["template"] for entry in source if entry["name"] == "default"), None)
    return source


class ChatTemplate:
    def __init__(self, source: str, vocabulary: Vocabulary, processor: Processor, stop_tokens: Iterable[str]) -> None:
        self._source, self._variables, self._processor = source, vocabulary.named_tokens, processor
        parts = [{"type": "text", "text": _PROBE}]
        as_string, as_parts = self._probe(_PROBE, ["user"]), self._probe(parts, ["user"])
        self._takes_strings = _PROBE in as_string
        self._takes_parts = _PROBE in as_parts and repr(parts) not in as_parts
        # A medium that the template doesn't know goes in as the text of its placeholder.
        self._known = {
            modality
            for modality, placeholder in processor.placeholders.items()
            if placeholder in self._probe([{"type": modality.value}], ["user"])
        }

        # A template may build a token from pieces, so look at what it writes as well as at its source.
        content = _PROBE if self._takes_strings else parts
        dialogues = (["system", "user"], ["user", "assistant", "user"], ["user", "assistant", "tool"])
        written = source + "".join(self._probe(content, roles) for roles in dialogues)
        named = {*vocabulary.named_tokens.values(), *stop_tokens}
        markers = [token for token in vocabulary.special_tokens.values() if token in written or token in named]
        media = [*processor.placeholders.values(), *processor.fill_tokens.values(), *processor.markup_tokens]
        self.control_tokens = ControlTokens(vocabulary, [*markers, *media])

    def render(self, conversation: Conversation) -> str:
        """Users' text comes out quoted: encode the result with `control_tokens`."""
        quote = self.control_tokens.quote
        messages = [
            {**quote(dict(turn.extras)), "role": turn.role, "content": self._content(turn.content)}
            for turn in conversation.turns
        ]
        options = {
            "add_generation_prompt": conversation.add_generation_prompt,
            "continue_final_message": conversation.continue_final_message,
        }
        try:
            return self._render(messages, options | quote(dict(conversation.variables)))
        except Exception as error:  # a template can raise anything on a conversation that it doesn't expect
            raise RequestError(f"The chat template refused the messages: {error}", param="messages") from None

    def _content(self, content: Sequence[str | Modality]) -> str | list[dict[str, str]]:
        parts = self.control_tokens.quote(list(content) or [""])
        is_plain = len(parts) == 1 and isinstance(parts[0], str)
        if not self._takes_parts or (is_plain and self._takes_strings):
            return self._processor.part_separator.join(map(self._text, parts))
        return [
            {"type": part.value} if part in self._known else {"type": "text", "text": self._text(part)}
            for part in parts
        ]

    def _text(self, part: str | Modality) -> str:
        return part if isinstance(part, str) else self._processor.placeholders[part]

    def _render(self, messages: list[dict[str, Any]], variables: dict[str, Any]) -> str:
        variables = {**self._variables, **variables}
        rendered: Any = render_jinja_template([messages], chat_template=self._source, **variables)
        return rendered[0][0]

    def _probe(self, content: object, roles: list[str]) -> str:
        """What the template writes for a made-up dialogue; nothing if it refuses."""
        messages = [{"role": role, "content": content} for role in roles]
        try:
            return self._render(messages, {"add_generation_prompt": True})
        except TemplateSyntaxError as error:
            raise StartupError(f"The chat template has an error in line {error.lineno}: {error.message}") from error
        except Exception:
            return ""


def load_templates(
    checkpoint: Checkpoint,
    override: str | None,
    vocabulary: Vocabulary,
    processor: Processor,
    stop_tokens: Sequence[str],
) -> dict[Modality | None, ChatTemplate]:
    """The usual one under None, and those that take over where a chat has some kind of media."""
    sources: dict[Modality | None, str | None] = {None: read_template(checkpoint, override)}
    sources |= {} if override else processor.templates.items()
    return {key: ChatTemplate(text, vocabulary, processor, stop_tokens) for key, text in sources.items() if text}
