"""A stand-in for the Hugging Face Hub on loopback, which serves the same commits as every repository."""

import contextlib
import hashlib
import http.server
import json
import threading
import urllib.parse


class Hub:
    def __init__(self):
        self.commits, self.downloads = {}, []
        self.before = lambda method, path: None  # a status that it returns is the answer

    def commit(self, folder):
        self.commits[f"{len(self.commits) + 1:040x}"] = folder

    def answer(self, method, path, wanted_range):
        if status := self.before(method, path):
            return status, {"Retry-After": 0}, b""
        latest = list(self.commits)[-1]
        if path.startswith("/api/"):
            folder = self.commits[latest]
            files = [{"rfilename": each.relative_to(folder).as_posix()} for each in folder.rglob("*") if each.is_file()]
            return 200, {}, json.dumps({"id": "some/model", "sha": latest, "siblings": files}).encode()
        revision, name = path.split("/", 5)[4:]
        commit = latest if revision == "main" else revision
        body = (self.commits[commit] / name).read_bytes()
        headers = {"ETag": hashlib.sha1(body).hexdigest(), "X-Repo-Commit": commit}
        if wanted_range:
            first, last = map(int, wanted_range.removeprefix("bytes=").split("-"))
            return 206, headers, body[first : last + 1]
        self.downloads += [name] * (method == "GET")
        return 200, headers, body


@contextlib.contextmanager
def serving(folder):
    hub = Hub()
    hub.commit(folder)

    class Handler(http.server.BaseHTTPRequestHandler):
        def log_message(self, *arguments):
            pass

        def do_GET(self):
            path = urllib.parse.unquote(self.path.partition("?")[0])
            status, headers, body = hub.answer(self.command, path, self.headers.get("Range"))
            self.send_response(status)
            for key, value in (headers | {"Content-Length": len(body)}).items():
                self.send_header(key, value)
            self.end_headers()
            self.wfile.write(b"" if self.command == "HEAD" else body)

        do_HEAD = do_GET

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        hub.address = f"http://127.0.0.1:{server.server_port}"
        try:
            yield hub
        finally:
            server.shutdown()
