from sgl_mm.multimodal.processor import Processor


class LlamaProcessor(Processor):
    """Text only."""
