from types import MappingProxyType

from sgl_mm.multimodal.items import Modality
from sgl_mm.speech.prompted import PromptedTranscriber

# From the publisher's model card. Each asks for text in its own language, whichever of the two is spoken.
INSTRUCTIONS = {
    "English": "Please listen to the audio snippet carefully and transcribe the content.\n",
    "Chinese": "请仔细听这段音频片段，并将其内容逐字记录。\n",  # noqa: RUF001
}


class MiniCPMTranscriber(PromptedTranscriber):
    languages = target_languages = MappingProxyType({"en": "english", "zh": "chinese"})

    def instruction(self, language: str | None, target: str | None) -> list[str | Modality]:
        return [INSTRUCTIONS[target or language or "English"], Modality.AUDIO]
