"""An OpenAI-compatible server. Its address and key come from the user, never from a file."""

import os
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any
from urllib.parse import urlsplit

from croq.errors import CroqError, first_line, require_extra

OPENAI_URL = "https://api.openai.com/v1"
CONCURRENCY = 8
RETRIES = 4
TIMEOUT_SECONDS = 120


@dataclass
class Server:
    """`fitted_on` is the address in a saved file, if there is one."""

    base_url: str | None = field(default=None, repr=False)
    concurrency: int = CONCURRENCY
    fitted_on: str | None = None
    _refused: set[str] = field(default_factory=set)

    def __post_init__(self) -> None:
        if self.concurrency < 1:
            raise CroqError(f"concurrency={self.concurrency} is below 1. Use 1 or more.")
        self.base_url = self.base_url or os.environ.get("OPENAI_BASE_URL") or None

    @property
    def address(self) -> str:
        """The URL without a password or a query, either of which may hold a key."""
        parts = urlsplit(self.base_url or self.fitted_on or OPENAI_URL)
        if parts.scheme not in ("http", "https"):
            raise CroqError("The base URL must look like http://localhost:8080/v1. Correct it.")
        return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path.rstrip('/')}"

    @cached_property
    def client(self) -> Any:
        if self.base_url is None and self.address != OPENAI_URL:
            raise CroqError(
                f"This fit used the server at {self.address!r}. A saved file cannot choose where "
                "your questions and your key go: name the server yourself, with --base-url "
                "(base_url=) or OPENAI_BASE_URL."
            )
        key = os.environ.get("OPENAI_API_KEY", "").strip()
        if self.address == OPENAI_URL and not key:
            raise CroqError("OPENAI_API_KEY is not set. Set it, or name a server with --base-url.")
        require_extra("openai", "openai:NAME", "openai")
        import openai

        return openai.OpenAI(
            base_url=self.base_url or OPENAI_URL,
            api_key=key or "unused",
            max_retries=RETRIES,
            timeout=TIMEOUT_SECONDS,
        )

    def complete(
        self, model: str, prompt: str, wishes: dict[str, Any], **needs: Any
    ) -> dict[str, Any]:
        """Return the reply to one message. `wishes` are dropped if the server refuses them."""
        client = self.client
        import openai

        sent = {name: value for name, value in wishes.items() if name not in self._refused}
        try:
            reply = client.chat.completions.with_raw_response.create(
                model=model, messages=[{"role": "user", "content": prompt}], **sent, **needs
            ).http_response.json()
        except openai.OpenAIError as error:
            refused = {name for name in sent if name in str(error)}
            if not (isinstance(error, openai.BadRequestError) and refused):
                # Not chained: servers quote a wrong key in their errors.
                raise CroqError(self._explain(model, error)) from None
            self._refused |= refused
            return self.complete(model, prompt, wishes, **needs)
        except ValueError:
            raise CroqError(self.malformed) from None
        return reply  # type: ignore[no-any-return]

    @property
    def malformed(self) -> str:
        return f"{self.address} did not answer with a chat completion. Check the base URL."

    def _explain(self, model: str, error: Exception) -> str:
        said = str(error)
        for secret in (self.client.api_key, urlsplit(self.base_url or "").password):
            said = said.replace(secret, "[key]") if secret else said
        match getattr(error, "status_code", 0):
            case 401 | 403:
                return f"{self.address} refused the key for {model}. Check OPENAI_API_KEY."
            case 404:
                remedy = "Check the model's name, and that the base URL ends in /v1."
            case 400 | 413 | 422:
                remedy = NO_LOG_PROBABILITIES if "logprob" in said else "Check the model's limits."
            case _:
                remedy = "Finished work is cached: run it again, or lower --concurrency."
        return f"{self.address} failed on {model} ({first_line(Exception(said))}). {remedy}"


NO_LOG_PROBABILITIES = (
    "An openai: scorer needs log-probabilities. Name this model as the --chooser, which needs "
    "none, and score with embed:, rerank:, py:, given or a local model."
)
