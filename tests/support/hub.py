"""A stand-in for the Hugging Face Hub on loopback, which serves one folder as every repository."""

import contextlib
import hashlib
import http.server
import json
import threading
import urllib.parse

COMMIT = "a" * 40


@contextlib.contextmanager
def serving(folder):
    """Yields its address, and the list of the files that have been downloaded whole."""
    downloads = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def log_message(self, *arguments):
            pass

        def do_GET(self):
            path, status, headers = urllib.parse.unquote(self.path.partition("?")[0]), 200, {}
            files = {each.relative_to(folder).as_posix(): each for each in folder.rglob("*") if each.is_file()}
            if path.startswith("/api/"):
                entries = [
                    {"type": "file", "path": name, "size": file.stat().st_size, "oid": COMMIT}
                    for name, file in files.items()
                ]
                info = {"id": "some/model", "sha": COMMIT, "siblings": [{"rfilename": name} for name in files]}
                body = json.dumps(entries if "/tree/" in path or "paths-info" in path else info).encode()
            else:
                name = path.split("/", 5)[5]
                body = files[name].read_bytes()
                headers = {"ETag": hashlib.sha1(body).hexdigest(), "X-Repo-Commit": COMMIT}
                if wanted := self.headers.get("Range"):
                    first, last = map(int, wanted.removeprefix("bytes=").split("-"))
                    status, body = 206, body[first : last + 1]
                elif self.command == "GET":
                    downloads.append(name)
            self.send_response(status)
            for key, value in (headers | {"Content-Length": len(body)}).items():
                self.send_header(key, value)
            self.end_headers()
            self.wfile.write(b"" if self.command == "HEAD" else body)

        do_HEAD = do_POST = do_GET

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", downloads
        finally:
            server.shutdown()
