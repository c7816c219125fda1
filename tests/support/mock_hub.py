"""A Hugging Face Hub on loopback, with one repository."""

import hashlib
import http.server
import json
import threading
from contextlib import contextmanager
from urllib.parse import unquote, urlsplit

from huggingface_hub import constants, hf_api

NAME = "someone/model"


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, urlsplit(self.path).path
        is_listing = path.startswith(f"/api/models/{NAME}/revision/")
        rest = path.partition("/revision/" if is_listing else f"/{NAME}/resolve/")[2]
        revision, _, file = rest.partition("/")
        commit = hub.branches.get(unquote(revision), revision)
        files = hub.commits.get(commit, {})
        body = files.get(file)
        if is_listing and files:
            siblings = [{"rfilename": name} for name in files]
            body = json.dumps({"id": NAME, "sha": commit, "siblings": siblings}).encode()
        elif self.command == "GET" and file:
            hub.fetched.add(file)
        self.send_response(404 if body is None else 200)
        self.send_header("Content-Length", str(len(body or b"")))
        self.send_header("X-Repo-Commit", commit)
        self.send_header("ETag", f'"{hashlib.sha1(body or b"").hexdigest()}"')
        self.end_headers()
        self.wfile.write(body if body and self.command == "GET" else b"")

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


class Hub(http.server.ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.branches, self.commits, self.fetched = {}, {}, set()

    def push(self, folder, branch="main"):
        commit = self.branches[branch] = f"{len(self.commits) + 1:040x}"
        self.commits[commit] = {path.name: path.read_bytes() for path in folder.iterdir()}
        return commit

    def go_down(self):
        self.shutdown()
        self.server_close()


@contextmanager
def serving(monkeypatch, cache):
    """Point this process and its children at a new hub, with an empty `cache`."""
    with Hub() as hub:
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{hub.server_port}"
        for name, value in {"HF_ENDPOINT": url, "HF_HUB_CACHE": cache}.items():
            monkeypatch.setenv(name, str(value))
        for name in ("NO_PROXY", "no_proxy"):
            monkeypatch.setenv(name, "127.0.0.1")
        # The client has read the environment already.
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
        monkeypatch.setattr(hf_api.api, "endpoint", url)
        yield hub
        hub.shutdown()
