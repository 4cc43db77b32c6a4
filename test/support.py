"""Pictures, servers and an in-process engine for the tests."""

import base64
import contextlib
import io
import re
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import httpx2
import numpy as np
import openai
import psutil
from PIL import Image

from sgl_mm.checkpoint import Checkpoint
from sgl_mm.ipc.messages import Features, Generate
from sgl_mm.models.registry import family_of
from sgl_mm.multimodal.items import Modality
from sgl_mm.runner.model_runner import ModelRunner
from sgl_mm.sampling_params import SamplingParams
from sgl_mm.scheduler.scheduler import Scheduler
from sgl_mm.server_args import ServerArgs
from sgl_mm.tokenizer.chat_template import ChatTemplate, Conversation, Turn, read_template
from sgl_mm.tokenizer.prompt import PromptBuilder
from sgl_mm.tokenizer.vocabulary import Vocabulary


def noise(seed, width=96, height=64):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


def encoded(image, kind="PNG", **options):
    image.save(data := io.BytesIO(), kind, **options)
    return data.getvalue()


def image_part(image, **fields):
    data = image if isinstance(image, bytes) else encoded(image)
    url = "data:image/png;base64," + base64.b64encode(data).decode()
    return {"type": "image_url", "image_url": {"url": url, **fields}}


def user(*content):
    def part(entry):
        if isinstance(entry, str):
            return {"type": "text", "text": entry}
        return entry if isinstance(entry, dict) else image_part(entry)

    return [{"role": "user", "content": [part(entry) for entry in content]}]


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)
    return result


@dataclass
class RunningServer:
    process: subprocess.Popen
    log: Path
    url: str = ""

    def __post_init__(self):
        self.http = httpx2.Client(timeout=300, trust_env=False)

    @property
    def scheduler(self):
        (child,) = wait_for(psutil.Process(self.process.pid).children)
        return child

    def wait_until_ready(self):
        def greeting():
            assert self.process.poll() is None, self.log.read_text()
            return re.search(r"Serving on (\S+)\. ", self.log.read_text())

        self.url = wait_for(greeting, 600)[1]
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key="key", max_retries=0, http_client=self.http)

    def chat(self, messages, extra=None, **options):
        options = {"max_tokens": 8, **options}
        extra = {"ignore_eos": True, "return_token_ids": True, **(extra or {})}
        return self.client.chat.completions.create(model="any", messages=messages, extra_body=extra, **options)

    def post(self, path, **body):
        return self.http.post(self.url + path, json=body)


@contextlib.contextmanager
def launch(*flags, wait=True, **popen_options):
    command = [sys.executable, "-m", "sgl_mm.launch_server", "--port", "0", *map(str, flags)]
    with tempfile.NamedTemporaryFile() as log:
        server = RunningServer(subprocess.Popen(command, stdout=log, stderr=log, **popen_options), Path(log.name))
        try:
            if wait:
                server.wait_until_ready()
            yield server
        finally:
            server.http.close()
            server.process.terminate()
            server.process.wait(60)


class LocalEngine:
    """The prompt builder, scheduler and runner in one process, so that a test can look inside."""

    def __init__(self, model, **flags):
        checkpoint, args = Checkpoint.open(str(model)), ServerArgs(**flags)
        checkpoint.download_weights()
        self.runner = ModelRunner.load(checkpoint, args)
        self.scheduler = Scheduler(args, self.runner.capacity)
        self.processor = family_of(checkpoint).processor_class()(checkpoint)
        vocabulary = Vocabulary(checkpoint)
        template = ChatTemplate(read_template(checkpoint, None), vocabulary, self.processor, [])
        self.prompts = PromptBuilder(vocabulary, self.processor, template, self.runner.capacity)

    def prompt(self, *content, salt=None, **overrides):
        media = [
            self.processor.process_image(part, self.processor.settings(Modality.IMAGE, False, overrides))
            for part in content
            if not isinstance(part, str)
        ]
        turn = Turn("user", [part if isinstance(part, str) else Modality.IMAGE for part in content])
        return self.prompts.from_chat(Conversation([turn]), media, salt)

    def run(self, prompts, max_new_tokens=8, score_from=None, **sampling):
        """Each prompt's outputs."""
        scheduler, params = self.scheduler, SamplingParams(max_new_tokens, **{"top_logprobs": 0, **sampling})
        for index, prompt in enumerate(prompts):
            scheduler.add(Generate(index, prompt.input_ids, params, prompt.media, prompt.namespace, score_from))
        while not scheduler.is_idle:
            if plan := scheduler.plan():
                self.runner.submit(plan)
                scheduler.complete(self.runner.collect())
            fetches = scheduler.encoder.take_fetches()
            assert plan or fetches, "the scheduler hangs"
            for fetch in fetches:
                features = prompts[fetch.request_id].features
                scheduler.encoder.receive(Features({digest: features[digest] for digest in fetch.digests}))
        scheduler.audit_idle()
        outputs = scheduler.take_outputs()
        return [[output for output in outputs if output.request_id == index] for index in range(len(prompts))]

    def tokens(self, prompts, *args, **options):
        return [[output.token for output in outputs if output.token] for outputs in self.run(prompts, *args, **options)]
