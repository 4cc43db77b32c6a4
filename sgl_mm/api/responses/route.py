from sgl_mm.api.replies import Frames
from sgl_mm.api.schemas import Schema
from sgl_mm.tokenizer.manager import TokenizerManager


class ResponsesRequest(Schema):
    pass


def create_response(manager: TokenizerManager, body: ResponsesRequest) -> Frames:
    raise NotImplementedError
