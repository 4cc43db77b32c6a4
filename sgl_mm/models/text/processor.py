from sgl_mm.multimodal.processor import Processor


class TextProcessor(Processor):
    """Text only."""
