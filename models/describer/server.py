"""A vision-language model behind an OpenAI-compatible chat server, such as vLLM, Ollama or llama.cpp."""

import base64
import hashlib
import io
import os
import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from copy import copy
from pathlib import Path
from typing import Any, Self

from PIL.Image import Image

from eventcap.core.errors import EventcapError
from eventcap.core.files import json_bytes, read_json
from eventcap.core.locations import Location
from eventcap.core.outputs import write_file
from eventcap.models.describer.backend import Answer, Prompt, Undescribed
from eventcap.models.describer.question import Question

DEFAULT_CONCURRENCY = 16

_KEY = "OPENAI_API_KEY"
_RETRIES = 8  # of a rate limit, a server's error or a lost connection. The client waits about 40 s in all.
_TRIES = 3  # for an answer that is no caption
_MOST_TOKENS = 2048  # leaves room for a model that reasons first
_LOOPBACK = ("localhost", "127.0.0.1", "::1", "0.0.0.0")
_OF_ONE_REQUEST = (400, 413, 422)  # errors that the next video may not meet
_REMEDIES = {
    400: "Check that the model takes several pictures in a request.",
    404: "Check --describer, and that --server ends as the server's API does, usually in /v1.",
    429: "Lower --concurrency, or check your quota.",
}

_kept_answers: ContextVar[Path | None] = ContextVar("kept_answers", default=None)


@contextmanager
def keeping_answers(folder: Path) -> Iterator[None]:
    """In the block, each answer is saved in the folder as it arrives, and none there is asked for again."""
    token = _kept_answers.set(folder)
    try:
        yield
    finally:
        _kept_answers.reset(token)


class ChatServer:
    """Several threads may call `generate`. Together they keep `concurrency` requests under way."""

    longest_side = 768

    def __init__(self, url: str, model: str, question: Question, concurrency: int) -> None:
        self._url, self._model, self._question = Location(url), model, question
        if self._url.url.scheme not in ("http", "https") or not self._url.url.hostname:
            raise EventcapError("--server should be a URL such as http://localhost:8000/v1.")
        if concurrency < 1:
            raise EventcapError(f"--concurrency should be 1 or more, not {concurrency}.")
        self._key = os.environ.get(_KEY, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise EventcapError(f"{_KEY} holds a character that no key has. Copy the key again.")
        import openai  # takes a second

        self._client = openai.OpenAI(
            base_url=url,
            api_key=self._key or "none",  # the client insists on one, and most local servers ignore it
            max_retries=_RETRIES,
            # Pictures go to this URL alone, and never through a proxy to reach this same machine.
            http_client=openai.DefaultHttpxClient(
                follow_redirects=False, trust_env=self._url.url.hostname not in _LOOPBACK
            ),
        )
        self.concurrency = concurrency
        self.identity = f"served {model}"  # without the address, which changes from job to job on a cluster
        self._requests = ThreadPoolExecutor(concurrency)
        self._room = threading.Semaphore(2 * concurrency)  # so that decoding stays only a little ahead

    def pictures_for(self, seconds: float) -> int:
        return 3

    def asking(self, question: Question) -> Self:
        (other := copy(self))._question = question
        return other

    def generate(self, prompts: Iterable[Prompt]) -> list[Answer]:
        answers: list[Future[Answer]] = []
        has_failed = threading.Event()

        def on_done(answer: Future[Answer]) -> None:
            if answer.cancelled() or answer.exception():
                has_failed.set()
            self._room.release()

        for prompt in prompts:
            self._room.acquire()
            try:
                answers.append(self._requests.submit(self._answer, prompt, _kept_answers.get(), has_failed))
            except RuntimeError:  # `close` was called, which the other waiting threads must learn too
                self._room.release()
                raise
            answers[-1].add_done_callback(on_done)
            if has_failed.is_set():
                break
        for answer in answers:
            answer.exception()  # waits, so that even after a failure all that was paid for is kept
        return [answer.result() for answer in answers]

    def close(self) -> None:
        """Send no more requests, and wait for those that are under way."""
        self._requests.shutdown(cancel_futures=True)

    def _answer(self, prompt: Prompt, kept: Path | None, has_failed: threading.Event) -> Answer:
        if has_failed.is_set():  # `generate` raises the earlier failure, and never returns this
            return Answer("")
        content: list[dict[str, Any]] = [
            {"type": "image_url", "image_url": {"url": _data_url(picture)}} for picture in prompt.pictures
        ]
        content.append({"type": "text", "text": prompt.text})
        file = kept and kept / f"{hashlib.sha256(json_bytes([self._model, content])).hexdigest()}.json"
        if file and file.exists():
            return Answer(read_json(file))
        for number in range(_TRIES):
            text, fault = self._ask(content, is_greedy=number == 0)
            if not fault:
                if file:
                    write_file(file, json_bytes(text))
                return Answer(text)
        raise Undescribed(f"{self._model} {fault}.")

    def _ask(self, content: Any, is_greedy: bool) -> tuple[str, str | None]:
        """The answer, and its fault if it has one."""
        import openai

        try:
            completion = self._client.chat.completions.create(
                model=self._model,
                messages=[{"role": "user", "content": content}],
                max_completion_tokens=_MOST_TOKENS,
                temperature=0 if is_greedy else openai.omit,
            )
            choice = completion.choices[0]
            text = " ".join((choice.message.content or "").rpartition("</think>")[2].split())
        except openai.APIStatusError as error:
            if error.code in ("content_filter", "content_policy_violation"):
                return "", "refused to answer"
            if is_greedy and error.param == "temperature":  # models that reason take none
                return self._ask(content, is_greedy=False)
            raise self._explained(error.status_code, error.body) from None
        except openai.APITimeoutError:
            raise EventcapError(
                f"--server {self._url} is too slow. Check it, or lower --concurrency."
            ) from None
        except openai.APIConnectionError:
            raise EventcapError(f"--server {self._url} does not answer. Check that it is running.") from None
        except (openai.APIError, AttributeError, LookupError, TypeError, ValueError):
            return "", f"gave no chat completion at {self._url}"  # the client checks no reply's shape
        if choice.message.refusal or choice.finish_reason == "content_filter":
            return "", "refused to answer"
        return text, self._question.fault(
            text, is_cut_off=choice.finish_reason in ("length", "abort", "error")
        )

    def _explained(self, status: int, body: object) -> EventcapError:
        failure = f"--server {self._url} answered with error {status}"
        if status in (401, 403):  # its message is left out, since servers quote parts of the key in it
            return EventcapError(f"{failure}. Set {_KEY} to a key that may use {self._model}.")
        said = " ".join(str(body.get("message", body) if isinstance(body, dict) else body or "").split())
        said = said.replace(self._key, "…") if self._key else said
        remedy = _REMEDIES.get(status, "Check the server, and run the command again.")
        kind = Undescribed if status in _OF_ONE_REQUEST else EventcapError
        return kind(f"{failure}: {said.rstrip('.') or 'no cause given':.300}. {remedy}")


def _data_url(picture: Image) -> str:
    picture.save(jpeg := io.BytesIO(), "JPEG", quality=90)
    return f"data:image/jpeg;base64,{base64.b64encode(jpeg.getvalue()).decode()}"
