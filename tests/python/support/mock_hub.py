"""A Hugging Face hub on loopback. Like the real one, it keeps weights on a second server."""

import hashlib
import json
import threading
import time
from collections import defaultdict, namedtuple
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

Request = namedtuple("Request", "server method file range authorization")


class LoopbackServer(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self, handler, address="127.0.0.1"):
        super().__init__((address, 0), handler)
        self.url = f"http://{address}:{self.server_port}"

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


def etag_of(name, content):
    if name.endswith((".safetensors", ".gguf")):
        return hashlib.sha256(content).hexdigest()
    return hashlib.sha1(b"blob %d\0%b" % (len(content), content)).hexdigest()


class MockHub:
    """Serves one model, `id`."""

    id = "acme/tiny"

    def __init__(self):
        self.commits = {}
        self.branches = {}
        self.requests = []
        self.arrivals = []
        self.required_token = None
        self.honours_ranges = True
        # Mirrors send no redirects, and say nothing about a 404.
        self.is_mirror = False
        # For each file: headers that replace the true ones.
        self.lies = defaultdict(dict)
        # For each file, what its next GETs do: "cut" or "stall" half way, "flip" a bit, run
        # "long", start at the wrong "offset", or answer with this status, or status and headers.
        self.faults = defaultdict(list)
        # For each file, the status and headers with which its next HEADs are answered.
        self.refusals = defaultdict(list)
        self.stalled = threading.Event()
        self.go_on = threading.Event()
        self.front = LoopbackServer(Handler)
        self.store = LoopbackServer(Handler, "127.0.0.2")
        self.front.hub = self.store.hub = self
        self.url = self.front.url

    def publish(self, files, branch="main"):
        commit = hashlib.sha1(b"%d" % len(self.commits)).hexdigest()
        self.commits[commit] = files
        self.branches[branch] = commit
        return commit

    def downloads(self, file=None):
        """The requests that were answered with a file's bytes, or should have been."""
        return [r for r in self.requests if r.method == "download" and file in (None, r.file)]


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def handle(self):
        try:
            super().handle()
        except ConnectionError:
            self.close_connection = True

    def record(self, method, file):
        server = "store" if self.server is self.hub.store else "front"
        headers = self.headers["Range"], self.headers["Authorization"]
        self.hub.requests.append(Request(server, method, file, *headers))
        self.hub.arrivals.append(time.time())

    def reply(self, status, headers, body=b"Not the file"):
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | headers).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def refuse(self, status, code, commit=None):
        headers = {"X-Error-Code": code} | ({"X-Repo-Commit": commit} if commit else {})
        self.reply(status, {} if self.hub.is_mirror else headers)

    def do_GET(self):
        hub = self.hub = self.server.hub
        path = urlsplit(self.path).path
        self.record(self.command, path)
        is_redirected = path.startswith("/content/")
        if path.startswith(f"/api/models/{hub.id}"):
            return self.serve_api(path)
        repo, _, rest = path.removeprefix("/content").partition("/resolve/")
        revision, _, name = map(unquote, rest.partition("/"))
        commit = hub.branches.get(revision, revision)
        is_allowed = self.headers["Authorization"] == f"Bearer {hub.required_token}"
        if self.command == "HEAD" and hub.refusals[name]:
            return self.reply(*hub.refusals[name].pop(0))
        if repo != f"/{hub.id}":
            return self.refuse(404 if hub.is_mirror else 401, "RepoNotFound")
        if hub.required_token and self.server is hub.front and not is_allowed:
            return self.refuse(403 if self.headers["Authorization"] else 401, "GatedRepo")
        if commit not in hub.commits:
            return self.refuse(404, "RevisionNotFound")
        if name not in hub.commits[commit]:
            return self.refuse(404, "EntryNotFound", commit)

        content = hub.commits[commit][name]
        etag = f'"{etag_of(name, content)}"'
        if self.server is hub.store:
            return self.serve_file(name, content, {"ETag": '"the-stores-own"'})
        if is_redirected or hub.is_mirror:
            headers = {"X-Repo-Commit": commit, "ETag": f"W/{etag}"}
            return self.serve_file(name, content, headers | hub.lies[name])
        headers = {"X-Repo-Commit": commit, "X-Linked-ETag": etag, "Location": f"/content{path}"}
        if name.endswith((".safetensors", ".gguf")):
            headers |= {"X-Linked-Size": len(content), "Location": f"{hub.store.url}/content{path}"}
        return self.reply(302, headers | hub.lies[name])

    do_HEAD = do_GET

    def serve_api(self, path):
        """What huggingface_hub asks before it downloads a whole snapshot."""
        revision = unquote(path.partition("/revision/")[2]) or "main"
        commit = self.hub.branches.get(revision, revision)
        if commit not in self.hub.commits:
            return self.refuse(404, "RevisionNotFound")
        files = self.hub.commits[commit]
        answer = {"id": self.hub.id, "sha": commit, "siblings": [{"rfilename": n} for n in files]}
        if "/tree/" in path:
            answer = [
                {"type": "file", "path": name, "size": len(content), "oid": etag_of(name, content)}
                for name, content in files.items()
                if "additional_chat_templates" not in path
            ]
        return self.reply(200, {}, json.dumps(answer).encode())

    def serve_file(self, name, content, headers):
        if self.command == "HEAD":
            return self.reply(200, headers, content)
        self.record("download", name)
        fault = self.hub.faults[name].pop(0) if self.hub.faults[name] else None
        if isinstance(fault, int):
            return self.reply(fault, {})
        if isinstance(fault, tuple):
            return self.reply(*fault)
        status, body = 200, content
        if self.headers["Range"] and self.hub.honours_ranges:
            first = int(self.headers["Range"].removeprefix("bytes=").removesuffix("-"))
            first -= fault == "offset"
            status, body = 206, content[first:]
            headers["Content-Range"] = f"bytes {first}-{len(content) - 1}/{len(content)}"
        if fault == "flip":
            body = body[:-1] + bytes([body[-1] ^ 1])
        if fault == "long":
            body = body * 2
        if fault not in ("cut", "stall"):
            return self.reply(status, headers, body)

        half = len(body) // 2
        self.reply(status, headers | {"Content-Length": len(body)}, body[:half])
        self.close_connection = True
        if fault == "stall":
            self.hub.stalled.set()
            self.hub.go_on.wait()
            self.wfile.write(body[half:])
