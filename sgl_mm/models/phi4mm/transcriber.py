from sgl_mm.multimodal.items import Modality
from sgl_mm.speech.prompted import PromptedTranscriber

LANGUAGES = {
    "en": "english",
    "zh": "chinese",
    "de": "german",
    "fr": "french",
    "it": "italian",
    "ja": "japanese",
    "es": "spanish",
    "pt": "portuguese",
}


class Phi4MMTranscriber(PromptedTranscriber):
    """With the instructions of the publisher's model card."""

    languages = target_languages = LANGUAGES

    def instruction(self, language: str | None, target: str | None) -> list[str | Modality]:
        return [
            Modality.AUDIO,
            f"Translate the audio to {target}." if target else "Transcribe the audio clip into text.",
        ]
