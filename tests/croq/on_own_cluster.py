"""Say which processes of a cluster that croq starts could reach a server on loopback."""

import json
import os
import threading
from http.server import HTTPServer, SimpleHTTPRequestHandler
from unittest.mock import patch

import psutil
import requests

from croq.parallel import LOCAL, _connect

server = HTTPServer(("127.0.0.1", 0), SimpleHTTPRequestHandler)
threading.Thread(target=server.serve_forever, daemon=True).start()


def reaches(environment):
    with patch.dict(os.environ, environment, clear=True):
        try:
            return requests.get(f"http://127.0.0.1:{server.server_port}", timeout=5).ok
        except ValueError:
            return False


ray = _connect(LOCAL)
(usage,) = [own for own in psutil.Process().children() if "dashboard.py" in str(own.cmdline())]
worker = ray.get(ray.remote(lambda: dict(os.environ)).remote())
print(json.dumps({"usage module": reaches(usage.environ()), "worker": reaches(worker)}))
