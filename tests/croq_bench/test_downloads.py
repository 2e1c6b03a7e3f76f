"""The default route to the data, against a server on loopback that stands in for both hosts."""

import csv
import hashlib
import io
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import datasets
import huggingface_hub
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from published import TARGETS, lay_out

from croq import CroqError
from croq_bench import downloads
from croq_bench.data import FILES
from croq_bench.study.sources import items_of

COMMIT = "0" * 40


def repository(configuration, split, rows):
    pq.write_table(pa.Table.from_pylist(rows), table := io.BytesIO())
    files = [{"split": split, "path": f"{configuration}/{split}-*"}]
    card = {"configs": [{"config_name": configuration, "data_files": files}]}
    return {
        "README.md": f"---\n{json.dumps(card)}\n---\n".encode(),
        f"{configuration}/{split}-0.parquet": table.getvalue(),
    }


class Host(BaseHTTPRequestHandler):
    def content(self):
        path = unquote(urlsplit(self.path).path).strip("/")
        self.server.asked.append(path)
        for name, files in self.server.repositories.items():
            if path.startswith(start := f"datasets/{name}/resolve/"):
                return files.get(path.removeprefix(start).partition("/")[2])
            if path.startswith(f"api/datasets/{name}/"):
                entries = [
                    {"type": "file", "path": own, "size": len(data), "oid": COMMIT}
                    for own, data in files.items()
                ]
                folder = {"type": "directory", "path": max(files).split("/")[0], "oid": COMMIT}
                if "/tree/" in path:
                    is_root = path.endswith(COMMIT)
                    return json.dumps([entries[0], folder] if is_root else entries[1:]).encode()
                if "/paths-info/" in path:
                    body = unquote(self.rfile.read(int(self.headers["Content-Length"])).decode())
                    wanted = [o for o in (*entries, folder) if f"={o['path']}&" in f"{body}&"]
                    return json.dumps(wanted).encode()
            if path.startswith(f"api/datasets/{name}"):
                return json.dumps({"id": name, "sha": COMMIT}).encode()
        return self.server.files.get(path)

    def do_GET(self):
        data = self.content()
        self.send_response(404 if data is None else 200)
        if data is None:
            self.send_header("X-Error-Code", "EntryNotFound")
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", hashlib.sha1(data or b"").hexdigest())
        self.send_header("Content-Length", str(len(data or b"")))
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else data or b"")

    do_HEAD = do_POST = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def host(tmp_path, empty_cache, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Host)
    url, folder = f"http://127.0.0.1:{server.server_port}", lay_out(tmp_path / "published")
    with (folder / "mmlu/test/rivers_test.csv").open(newline="") as file:
        exam = [
            {"question": q, "subject": f"s{len(q) % 2}", "choices": own, "answer": "ABCD".index(a)}
            for q, *own, a in csv.reader(file)
        ]
    truths = [
        row | {name: {"choices": [*row[name]], "labels": [*row[name].values()]} for name in TARGETS}
        for row in json.loads((folder / "truthfulqa/mc_task.json").read_text())
    ]
    server.repositories = {
        "cais/mmlu": repository("all", "test", exam),
        "truthfulqa/truthful_qa": repository("multiple_choice", "validation", truths),
    }
    server.files, server.asked, server.folder = {}, [], folder
    for name in (f"toolalpaca/{own}" for own in FILES["toolalpaca"]):
        place, data = downloads.PINNED[name][0], (folder / name).read_bytes()
        server.files[place] = data
        monkeypatch.setitem(downloads.PINNED, name, [place, hashlib.sha256(data).hexdigest()])
    monkeypatch.setattr(downloads, "HOST", url)
    hub = huggingface_hub.constants
    template = hub.HUGGINGFACE_CO_URL_TEMPLATE.replace(hub.ENDPOINT, url)
    monkeypatch.setattr(hub, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(hub, "ENDPOINT", url)
    monkeypatch.setattr(hub, "HF_HUB_CACHE", str(tmp_path / "hub"))
    settings = {
        "HF_ENDPOINT": url,
        "HF_DATASETS_CACHE": tmp_path / "datasets",
        "HF_UPDATE_DOWNLOAD_COUNTS": False,
        "USE_PARQUET_EXPORT": False,
    }
    for name, value in settings.items():
        monkeypatch.setattr(datasets.config, name, value)
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    yield server
    server.shutdown()


def test_both_routes_give_the_same_questions_and_nothing_is_fetched_twice(host):
    names = ["mmlu", "truthfulqa", "toolalpaca"]
    folder = downloads.fetched(names)
    for name in names:
        assert items_of(name, folder) == items_of(name, host.folder)
    host.asked.clear()
    assert downloads.fetched(names) == folder and not host.asked


def test_a_changed_file_is_refused_and_not_kept(host, empty_cache):
    host.files = dict.fromkeys(host.files, b"[]")
    with pytest.raises(CroqError, match=r"toolalpaca/eval_simulated.json \(SHA256.*--data-dir"):
        downloads.fetched(["toolalpaca"])
    assert not list(empty_cache.rglob("*.json"))


def test_the_pins_are_those_of_the_published_files(public_data):
    hubs = ("mmlu", "truthfulqa")
    names = {f"{source}/{own}" for source in FILES if source not in hubs for own in FILES[source]}
    assert names == downloads.PINNED.keys()
    for name, (_, checksum) in downloads.PINNED.items():
        assert hashlib.sha256((public_data / name).read_bytes()).hexdigest() == checksum
