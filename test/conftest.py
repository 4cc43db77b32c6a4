import pytest
import tiny_models
from hypothesis import HealthCheck, settings
from support import launch

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=40, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def smolvlm(tmp_path_factory):
    return tiny_models.write_smolvlm(tmp_path_factory.mktemp("smolvlm"))


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return tiny_models.write_llama(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def granite(tmp_path_factory):
    return tiny_models.write_granite_speech(tmp_path_factory.mktemp("granite"))


@pytest.fixture(scope="session")
def ultravox(tmp_path_factory):
    return tiny_models.write_ultravox(tmp_path_factory.mktemp("ultravox"))


@pytest.fixture(scope="session")
def whisper(tmp_path_factory):
    return tiny_models.write_whisper(tmp_path_factory.mktemp("whisper"))


@pytest.fixture(scope="session")
def server(smolvlm):
    with launch("--model-path", smolvlm, "--served-model-name", "tiny", "--max-body-mb", 4) as running:
        yield running
