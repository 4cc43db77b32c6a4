from sgl_mm.multimodal.items import Modality
from sgl_mm.speech.prompted import PromptedTranscriber

LANGUAGES = {"en": "english", "fr": "french", "de": "german", "ja": "japanese", "pt": "portuguese", "es": "spanish"}


class GraniteSpeechTranscriber(PromptedTranscriber):
    """With the instructions that the publisher trains on."""

    languages = target_languages = LANGUAGES

    def instruction(self, language: str | None, target: str | None) -> list[str | Modality]:
        if target is None:
            return [Modality.AUDIO, "can you transcribe the speech into a written format?"]
        return [Modality.AUDIO, f"translate the speech to {target}"]
