"""moto's S3 on loopback, in a process of its own. A file says which requests are to fail."""

import json
import re
import subprocess
import sys
import time
from pathlib import Path
from urllib.parse import quote, unquote
from urllib.request import Request, urlopen

_DENIED = b"<Error><Code>AccessDenied</Code><Message>the store is closed</Message></Error>"


class S3Server:
    def __init__(self, folder):
        self._fault, self._buckets = folder / "fault", 0
        self.mend()
        self._process = subprocess.Popen(
            [sys.executable, "-P", __file__, self._fault],
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
        )
        self.url = f"http://127.0.0.1:{int(self._process.stdout.readline())}"

    def new_bucket(self):
        self._buckets += 1
        self.bucket = f"bucket{self._buckets}"
        self._request("PUT", "")

    def keys(self):
        listing = self._request("GET", "?list-type=2").decode()
        return [unquote(key) for key in re.findall("<Key>(.*?)</Key>", listing)]

    def read(self, key):
        return self._request("GET", f"/{quote(key)}")

    def fail(self, how, requests=""):
        """`deny` or `hang` those whose method and path, as in `PUT /bucket/key`, match."""
        draft = self._fault.with_suffix(".new")
        draft.write_text(json.dumps([how, requests]))
        draft.replace(self._fault)

    def mend(self):
        self.fail(None)

    def close(self):
        with self._process:
            self._process.kill()

    def _request(self, method, path):
        headers = {"Authorization": "AWS4-HMAC-SHA256 Credential=x/1/us-east-1/s3/", "X-Test": "1"}
        request = Request(f"{self.url}/{self.bucket}{path}", method=method, headers=headers)
        with urlopen(request, timeout=60) as response:
            return response.read()


def _serve(fault):
    from moto.moto_server.werkzeug_app import create_backend_app
    from werkzeug.serving import make_server

    s3 = create_backend_app("s3")

    def app(environ, respond):
        how, requests = json.loads(fault.read_text())
        line = f"{environ['REQUEST_METHOD']} {environ['PATH_INFO']}"
        if not how or "HTTP_X_TEST" in environ or not re.search(requests, line):
            return s3(environ, respond)
        time.sleep(600 * (how == "hang"))
        environ["wsgi.input"].read(int(environ.get("CONTENT_LENGTH") or 0))
        respond("403 Forbidden", [("Content-Length", str(len(_DENIED)))])
        return [] if environ["REQUEST_METHOD"] == "HEAD" else [_DENIED]

    server = make_server("127.0.0.1", 0, app, threaded=True)
    print(server.server_port, flush=True)
    server.serve_forever()


if __name__ == "__main__":
    _serve(Path(sys.argv[1]))
