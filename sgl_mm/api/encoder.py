from fastapi import FastAPI

from sgl_mm.tokenizer.manager import TokenizerManager


def add_encoder_routes(app: FastAPI, manager: TokenizerManager) -> None:
    pass
