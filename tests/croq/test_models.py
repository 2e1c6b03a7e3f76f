import http.server
import os
import subprocess
import sys
import threading

import pytest
import torch
import transformers
from tiny_models import noise, write_jsonl

from croq import CroqError
from croq.models import LocalModel, choose_device, choose_dtype


class Hub(http.server.BaseHTTPRequestHandler):
    """Refuses every model, in the way that its name asks for."""

    def do_HEAD(self):
        self.send_response(401)
        self.send_header("X-Error-Code", "GatedRepo" if "gated" in self.path else "RepoNotFound")
        self.end_headers()

    do_GET = do_HEAD

    def log_message(self, *_):
        pass


@pytest.mark.parametrize(
    ("name", "message"), [("gated", "is gated"), ("absent", "There is no model")]
)
def test_a_model_that_the_hub_refuses_gets_one_message(tmp_path, name, message):
    data = write_jsonl(tmp_path / "data.jsonl", noise(30))
    with http.server.HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        run = subprocess.run(
            [
                sys.executable,
                "-m",
                "croq",
                "fit",
                data,
                "--out",
                tmp_path / "f",
                "--scorer",
                f"x/{name}",
            ],
            env=os.environ | {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}"},
            capture_output=True,
            text=True,
        )
        server.shutdown()
    assert run.returncode == 1
    (line,) = run.stderr.splitlines()
    assert message in line and f"x/{name}" in line


def test_folders_that_hold_no_language_model(tmp_path):
    with pytest.raises(CroqError, match="There is no model"):
        LocalModel(str(tmp_path / "absent"))
    with pytest.raises(CroqError, match=r"has no config\.json"):
        LocalModel(str(tmp_path))
    transformers.BertConfig().save_pretrained(tmp_path)
    with pytest.raises(CroqError, match="is a text encoder"):
        LocalModel(str(tmp_path))


def test_a_checkpoint_without_its_output_layer_is_refused(tiny, tmp_path):
    transformers.AutoModel.from_pretrained(tiny["llama3"]).save_pretrained(tmp_path)
    with pytest.raises(CroqError, match="no weights for lm_head"):
        LocalModel(str(tmp_path)).load()


def test_a_missing_extra_gives_its_install_command(tiny, monkeypatch):
    model = LocalModel(tiny["llama3"], quantize="4bit")
    monkeypatch.setitem(sys.modules, "bitsandbytes", None)
    with pytest.raises(CroqError, match=r"pip install .*\[quant\]"):
        model.load()


@pytest.mark.parametrize("kind", ["cuda", "mps", None])
def test_the_accelerator_is_used_if_there_is_one(monkeypatch, kind):
    found = kind and torch.device(kind)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: found)
    assert choose_device("auto").type == (kind or "cpu")
    with pytest.raises(CroqError, match="not available"):
        choose_device("mps" if kind == "cuda" else "cuda")


@pytest.mark.parametrize(
    ("flag", "dtype"), [("avx512_bf16", torch.bfloat16), ("avx2", torch.float32)]
)
def test_bfloat16_is_used_only_where_it_is_native(monkeypatch, flag, dtype):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {flag: True})
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: True)
    assert choose_dtype("auto", torch.device("cpu")) == dtype
