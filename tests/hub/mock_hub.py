"""A hub on 127.0.0.1 that speaks the real one's protocol, with a second server as its storage for large files."""

import hashlib
import json
import re
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, quote, unquote, urlsplit

LARGE = 10_000
PAGE = 3


def git_id(content):
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()


def etag_of(content):
    return hashlib.sha256(content).hexdigest() if len(content) >= LARGE else git_id(content)


@dataclass
class Request:
    server: str
    method: str
    path: str
    authorization: str | None
    range: str | None


@dataclass
class Reply:
    status: int
    headers: dict = field(default_factory=dict)
    body: bytes = b""
    cut: int | None = None  # the connection closes after this many bytes of the body
    hold: threading.Event | None = None  # but not before this is set


def refusal(status, code, **headers):
    return Reply(status, {"X-Error-Code": code, **headers}, b"This is not the file.")


class MockHub:
    def __init__(self):
        self.commits = {}  # (repository, revision) -> commit
        self.files = {}  # commit -> name -> content
        self.blobs = {}
        self.gated = {}  # repository -> the token that opens it
        self.requests = []
        self.tamper = lambda request, reply: reply
        self.servers = [self.serve("hub", self.answer), self.serve("storage", self.answer_storage)]
        self.url, self.storage_url = (f"http://127.0.0.1:{server.server_port}" for server in self.servers)

    def publish(self, repository, files, revision="main"):
        """A data set's name starts with "datasets/". Returns the commit."""
        commit = git_id(repr([(name, git_id(content)) for name, content in files.items()]).encode())
        self.commits[repository, revision] = self.commits[repository, commit] = commit
        self.files[commit] = files
        self.blobs |= {etag_of(content): content for content in files.values()}
        return commit

    def downloads(self):
        return [request for request in self.requests if request.server == "storage"]

    def stop(self):
        for server in self.servers:
            server.shutdown()
            server.server_close()

    def answer(self, request):
        url = urlsplit(request.path)
        listing = re.fullmatch(r"/api/(?:models/)?(.+?)/tree/([^/]+)", url.path)
        match = listing or re.fullmatch(r"/(.+?)/resolve/([^/]+)/(.+)", url.path)
        if not match or not any(repository == match[1] for repository, _ in self.commits):
            return refusal(401, "RepoNotFound")
        if not listing and match[1] in self.gated and request.authorization != f"Bearer {self.gated[match[1]]}":
            return refusal(403 if request.authorization else 401, "GatedRepo")
        commit = self.commits.get((match[1], unquote(match[2])))
        if commit is None:
            return refusal(404, "RevisionNotFound")
        if listing:
            return self.page(url.path, self.files[commit], int(parse_qs(url.query).get("cursor", [0])[0]))
        content, headers = self.files[commit].get(unquote(match[3])), {"X-Repo-Commit": commit}
        if content is None:
            return refusal(404, "EntryNotFound", **headers)
        headers["X-Linked-Etag"] = f'"{etag_of(content)}"'
        if len(content) >= LARGE:
            location = f"{self.storage_url}/{etag_of(content)}"
            return Reply(302, {**headers, "X-Linked-Size": len(content), "Location": location}, b"Found")
        if not url.query:
            return Reply(307, {**headers, "Location": f"/{match[1]}/resolve/{commit}/{quote(unquote(match[3]))}?c"})
        return Reply(200, {"X-Repo-Commit": commit, "ETag": f'W/"{git_id(content)}"'}, content)

    def page(self, path, files, first):
        entries = [{"type": "directory", "path": "folder", "size": 0, "oid": git_id(b"")}]
        for name, content in files.items():
            large = {"lfs": {"oid": etag_of(content), "size": len(content), "pointerSize": 130}}
            entry = {"type": "file", "path": name, "size": len(content), "oid": git_id(content)}
            entries.append(entry | large if len(content) >= LARGE else entry)
        link = {"Link": f'<{self.url}{path}?recursive=true&cursor={first + PAGE}>; rel="next"'}
        return Reply(200, link if first + PAGE < len(entries) else {}, json.dumps(entries[first:][:PAGE]).encode())

    def answer_storage(self, request):
        content = self.blobs[request.path[1:]]
        if not request.range:
            return Reply(200, {}, content)
        first = int(re.fullmatch(r"bytes=(\d+)-", request.range)[1])
        return Reply(206, {"Content-Range": f"bytes {first}-{len(content) - 1}/{len(content)}"}, content[first:])

    def serve(self, name, answer):
        hub = self

        class Handler(BaseHTTPRequestHandler):
            protocol_version = "HTTP/1.1"
            disable_nagle_algorithm = True

            def do_GET(self):
                request = Request(name, self.command, self.path, self.headers["Authorization"], self.headers["Range"])
                hub.requests.append(request)
                reply = hub.tamper(request, answer(request))
                self.send_response(reply.status)
                for key, value in {"Content-Length": len(reply.body), **reply.headers}.items():
                    self.send_header(key, str(value))
                self.end_headers()
                if self.command == "GET":
                    self.wfile.write(reply.body[: reply.cut])
                if reply.hold:
                    reply.hold.wait(60)
                self.close_connection = reply.cut is not None

            do_HEAD = do_GET

            def log_message(self, *arguments):
                pass

        server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        server.handle_error = lambda *arguments: None  # Clients hang up on bodies that they do not want.
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        return server
