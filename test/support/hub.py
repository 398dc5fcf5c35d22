"""A stand-in for the Hugging Face Hub on loopback, with one repository."""

import contextlib
import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

REPOSITORY = "someone/model"
_COMMIT = "c0ffee" * 6 + "beef"


@contextlib.contextmanager
def serving_repository(folder, **facts):
    """Yields the Hub's address. `facts` are further keys of the repository's description."""
    files = {str(f.relative_to(folder)): f.read_bytes() for f in folder.rglob("*") if f.is_file()}
    siblings = [{"rfilename": name} for name in files]
    description = json.dumps({"id": REPOSITORY, "sha": _COMMIT, "siblings": siblings, **facts})
    routes = {f"/api/models/{REPOSITORY}": description.encode()}
    for revision in ("main", _COMMIT):
        routes |= {f"/{REPOSITORY}/resolve/{revision}/{name}": data for name, data in files.items()}

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            body = routes.get(self.path.partition("?")[0], b"")
            self.send_response(200 if body else 404)
            self.send_header("Content-Length", str(len(body)))
            self.send_header("ETag", hashlib.sha256(body).hexdigest())
            self.send_header("X-Repo-Commit", _COMMIT)
            self.end_headers()
            return body

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()
