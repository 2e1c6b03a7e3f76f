"""A real llama-server, and a mock of one for faults. Both bind to loopback."""

import json
import os
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from tiny_models import SMALL_CAUSAL

from croq import CroqError
from croq_bench import llama

KEY = "sk-test-0123456789"


@contextmanager
def llama_server(folder, *flags):
    """Yield the base URL of a server that runs SMALL_CAUSAL as "smol", and wants KEY."""
    try:
        llama.find_program()
    except CroqError as error:
        (pytest.fail if os.environ.get("CROQ_REQUIRE_SERVERS") else pytest.skip)(str(error))
    with llama.serve(SMALL_CAUSAL, folder, KEY, "-c", "4096", "-np", "2", "-t", "1", *flags) as url:
        yield url


def completion(text="A", tops=(("A", -0.1), ("B", -2.5)), model="mock"):
    listed = [{"token": token, "logprob": value} for token, value in tops or ()]
    logprobs = {"content": [{"token": text, "top_logprobs": listed}]} if tops else None
    choice = {"message": {"role": "assistant", "content": text}, "logprobs": logprobs}
    return 200, {"model": model, "choices": [choice], "usage": {"prompt_tokens": 10}}


class Mock(ThreadingHTTPServer):
    """`reply` maps a request's body to a status and a body. `seen` lists the bodies."""

    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.reply = lambda _: completion()
        self.seen, self.keys = [], set()
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.seen.append(body)
        self.server.keys.add(self.headers["Authorization"])
        status, reply = self.server.reply(body)
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("retry-after-ms", "1")
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    def log_message(self, *_):
        pass
