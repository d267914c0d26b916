"""As much of the Hugging Face Hub as its client needs to push, on loopback."""

import base64
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

TOKEN = "hf_notARealToken0123456789"


class HubServer(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.created, self.branches, self.commits = {}, {"main": {}}, []
        self.requests = 0
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def answer(self, path, body):
        if path == "/api/repos/create":
            order = json.loads(body)
            repo = f"{order['organization'] or 'me'}/{order['name']}"
            self.created.setdefault(repo, order["visibility"])
            return {"url": f"{self.url}/{repo}"}
        if path == "/api/validate-yaml":
            return {}
        repo, action, branch = re.fullmatch(r"/api/models/(.+?/.+?)/(\w+)/(.+)", path).groups()
        if action == "branch":
            self.branches.setdefault(branch, {})
            return {}
        files = self.branches[branch]
        if action == "tree":
            return [{"type": "file", "path": name, "size": 0, "oid": "0"} for name in files]
        if action == "preupload":
            plain = {"uploadMode": "regular", "shouldIgnore": False}
            return {"files": [{"path": f["path"], **plain} for f in json.loads(body)["files"]]}
        header, *changes = (json.loads(line)["value"] for line in body.splitlines())
        for change in changes:
            files.pop(change["path"], None)
            if "content" in change:
                files[change["path"]] = base64.b64decode(change["content"])
        self.commits.append(header["summary"])
        return {"commitUrl": f"{self.url}/{repo}/commit/{'0' * 40}", "commitOid": "0" * 40}


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.requests += 1
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        code, answer = 401, {"error": f"Invalid credentials: {self.headers['Authorization']}"}
        if self.headers["Authorization"] == f"Bearer {TOKEN}":
            try:
                code, answer = 200, self.server.answer(unquote(urlsplit(self.path).path), body)
            except (AttributeError, KeyError):
                code, answer = 404, {"error": "Not found"}
        content = json.dumps(answer).encode()
        self.send_response(code)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_POST

    def log_message(self, *_):
        pass
