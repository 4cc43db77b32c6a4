from fastapi import FastAPI

PLAYGROUND_PATHS: frozenset[str] = frozenset()


def add_playground(app: FastAPI) -> None:
    pass
