"""POST /v1/chat/completions"""

import asyncio
from contextlib import aclosing

from sgl_mm.api.replies import Frames, Json, Reply, token_text
from sgl_mm.api.sampling import make_choices
from sgl_mm.api.schemas import ChatRequest, ContentPart
from sgl_mm.errors import RequestError
from sgl_mm.multimodal.items import Modality
from sgl_mm.sampling_params import Token
from sgl_mm.tokenizer.chat_template import Conversation, Turn
from sgl_mm.tokenizer.generation import Choice, Delta
from sgl_mm.tokenizer.manager import TokenizerManager
from sgl_mm.tokenizer.media_loader import MediaPart


class ChatReply(Reply):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def opening(self, choice: Choice) -> Json:
        delta = {"role": "assistant", "content": ""}
        return {"index": choice.index, "delta": delta, "logprobs": None, "finish_reason": None}

    def describe(self, delta: Delta) -> Json:
        wanted = delta.choice.sampling.top_logprobs is not None
        logprobs = {"content": [self._with_rivals(token) for token in delta.tokens]} if wanted else None
        if self._options.stream:
            return {"delta": {"content": delta.text}, "logprobs": logprobs}
        return {"message": {"role": "assistant", "content": delta.text, "refusal": None}, "logprobs": logprobs}

    def _with_rivals(self, token: Token) -> Json:
        return {**self._logprob(token.id, token.logprob), "top_logprobs": [self._logprob(*top) for top in token.top]}

    def _logprob(self, token_id: int, logprob: float | None) -> Json:
        data = self._manager.vocabulary.token_bytes(token_id)
        return {"token": token_text(data), "logprob": logprob, "bytes": list(data)}


async def chat_completion(manager: TokenizerManager, body: ChatRequest) -> Frames:
    manager.prompts.check_takes_prompts()
    if body.top_logprobs and not body.logprobs:
        raise RequestError("top_logprobs needs logprobs to be true.", param="top_logprobs")
    with manager.admit(body.n):
        conversation, parts = await asyncio.to_thread(_read_messages, manager, body)
        async with manager.media.hold(parts, body.mm_processor_kwargs, body.cache_salt) as media:
            prompt = await asyncio.to_thread(manager.prompts.from_chat, conversation, media, body.cache_salt)
            choices = make_choices(
                manager,
                body,
                [prompt],
                max_tokens=body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens,
                default_max_tokens=manager.defaults.max_new_tokens,
                top_logprobs=body.top_logprobs if body.logprobs else None,
            )
            warnings = [f"{p.param}: {m.warning}." for p, m in zip(parts, media, strict=True) if m.warning]
            async with aclosing(ChatReply(manager, body, warnings).frames(choices)) as frames:
                async for frame in frames:
                    yield frame


def _read_messages(manager: TokenizerManager, body: ChatRequest) -> tuple[Conversation, list[MediaPart]]:
    turns, media = [], []
    for position, message in enumerate(body.messages):
        content: list[str | Modality] = []
        for index, wire_part in enumerate(message.content):
            part = _read_part(manager, wire_part, f"messages[{position}].content[{index}]")
            if isinstance(part, MediaPart):
                media.append(part)
            content.append(part.modality if isinstance(part, MediaPart) else part)
        extras = message.model_dump(include={"name", "tool_call_id"}, exclude_none=True)
        turns.append(Turn("system" if message.role == "developer" else message.role, content, extras))
    add_prompt = body.add_generation_prompt and not body.continue_final_message
    return Conversation(turns, add_prompt, body.continue_final_message, body.chat_template_kwargs), media


def _read_part(manager: TokenizerManager, part: ContentPart, param: str) -> str | MediaPart:
    match part:
        case ContentPart(type="text", text=str(text)) | ContentPart(type="refusal", refusal=str(text)):
            return text
        case ContentPart(type="image_url", image_url=image) if image:
            return MediaPart(Modality.IMAGE, image.url, param, low_detail=image.detail == "low")
        case ContentPart(type="audio_url", audio_url=link) if link:
            return MediaPart(Modality.AUDIO, link.url, param)
        case ContentPart(type="input_audio", input_audio=audio) if audio:
            return MediaPart(Modality.AUDIO, audio.data, param, inline=True)
        case ContentPart(type="audio_embeds", audio_embeds=str(data)):
            return MediaPart(Modality.AUDIO, data, param, inline=True, precomputed=True)
        case ContentPart(type="text" | "refusal" | "image_url" | "audio_url" | "input_audio" | "audio_embeds"):
            raise RequestError(f"{param}: a part of type {part.type} needs the field `{part.type}`.", param=param)
    raise manager.media.unsupported(f"a part of type {part.type!r}", param)
