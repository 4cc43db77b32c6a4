from fastapi import FastAPI

from sgl_mm.tokenizer.manager import TokenizerManager


def add_realtime(app: FastAPI, manager: TokenizerManager) -> None:
    pass
