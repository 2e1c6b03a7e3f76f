"""Run a small model on llama.cpp's server, on loopback."""

import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http.client import HTTPConnection
from pathlib import Path

import huggingface_hub

from croq.errors import CroqError

ALIAS = "smol"
START_SECONDS = 120


def find_program() -> Path:
    installed = Path(sys.prefix, "llama/bin")
    found = shutil.which("llama-server", path=installed) or shutil.which("llama-server")
    if not (found and _converter(Path(found)).exists()):
        raise CroqError("There is no llama-server with its converter. Run `make llama-server`.")
    return Path(found)


def _converter(program: Path) -> Path:
    return program.with_name("convert_hf_to_gguf.py")


@contextmanager
def serve(model: str, folder: Path, key: str, *flags: str) -> Iterator[str]:
    """Yield the base URL of a server that runs the model in 8 bits as `ALIAS`, and wants `key`."""
    program, weights = find_program(), folder / "model.gguf"
    source = huggingface_hub.snapshot_download(
        model,
        allow_patterns=["*.json", "*.txt", "model.safetensors"],
        ignore_patterns=["*/*", "*_results.json", "trainer_*"],
    )
    convert = [str(_converter(program)), source, "--outfile", str(weights), "--outtype", "q8_0"]
    done = subprocess.run([sys.executable, *convert], capture_output=True, text=True, check=False)
    if done.returncode:
        raise CroqError(f"{model} could not be converted for llama-server:\n{done.stderr[-500:]}")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    address = ["--host", "127.0.0.1", "--port", str(port), "--alias", ALIAS, "--api-key", key]
    with (folder / "log").open("wb") as log:
        command = [str(program), "-m", str(weights), *address, *flags]
        server = subprocess.Popen(command, stdout=log, stderr=log)
    try:
        deadline = time.monotonic() + START_SECONDS
        while not _is_up(port):
            if server.poll() is not None or time.monotonic() > deadline:
                raise CroqError(f"llama-server did not start:\n{(folder / 'log').read_text()}")
            time.sleep(0.2)
        yield f"http://127.0.0.1:{port}/v1"
    finally:
        server.terminate()
        server.wait()


def _is_up(port: int) -> bool:
    with suppress(OSError):
        connection = HTTPConnection("127.0.0.1", port, timeout=5)
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    return False
