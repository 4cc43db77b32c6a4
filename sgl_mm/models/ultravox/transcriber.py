from transformers.models.whisper.tokenization_whisper import LANGUAGES

from sgl_mm.multimodal.items import Modality
from sgl_mm.speech.prompted import PromptedTranscriber


class UltravoxTranscriber(PromptedTranscriber):
    """With the instructions that the publisher trains on."""

    languages = target_languages = LANGUAGES  # those that its tower has heard

    def instruction(self, language: str | None, target: str | None) -> list[str | Modality]:
        if target is None:
            return ["Repeat the following text, without any explanation: ", Modality.AUDIO]
        return [
            f"Please translate the text to {target}. Your response should only include the {target} translation, "
            "without any additional words:\n\n",
            Modality.AUDIO,
        ]
