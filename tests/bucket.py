"""An S3 server on loopback, and buckets behind a proxy that fails on request.

with Store() as store, Bucket(store) as bucket:
    os.environ.update(bucket.environment)
    bucket.put("data/x.npy", content)
    bucket.fail("503", every=3)
"""

import contextlib
import dataclasses
import datetime
import hashlib
import hmac
import http.client
import http.server
import os
import re
import secrets
import socket
import ssl
import subprocess
import tempfile
import threading
import time
import urllib.parse
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Literal, cast
from xml.etree import ElementTree

KEY_ID = "TESTKEYID"
SECRET = "hush-test-secret"
REGION = "us-east-1"
# Only turns a hang into a failure.
TIMEOUT = 600


def environment(endpoint: str) -> dict[str, str]:
    """With these, a client uses that endpoint, and no metadata service or profile."""
    return {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_REGION": REGION,
        "AWS_ACCESS_KEY_ID": KEY_ID,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "no_proxy": ",".join(filter(None, [os.environ.get("no_proxy"), "127.0.0.1"])),
    }


def _reserve_port() -> socket.socket:
    """Bound but not listening, it refuses connections, and only a server that names it gets it."""
    port = socket.socket()
    port.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    port.bind(("127.0.0.1", 0))
    return port


def isolate() -> socket.socket:
    """Replaces the user's AWS settings by an endpoint that refuses while the result is open."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        del os.environ[name]
    port = _reserve_port()
    os.environ.update(environment(f"http://127.0.0.1:{port.getsockname()[1]}"))
    return port


class Store(contextlib.ExitStack):
    """SeaweedFS. It starts in 3 s, but for 15 s only one bucket can begin to take objects."""

    def __init__(self) -> None:
        super().__init__()
        with contextlib.ExitStack() as stack:
            self._start(stack)
            self.push(stack.pop_all())

    def _start(self, stack: contextlib.ExitStack) -> None:
        install = ["bash", "-c", "source scripts/env.sh; ensure_env environment-store.yml"]
        prefix = subprocess.check_output(install, cwd=Path(__file__).parents[1], text=True).strip()
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="accrual-store-")))
        ports = {
            f"{part}.port{kind}": stack.enter_context(_reserve_port()).getsockname()[1]
            for part in ("master", "volume", "filer", "s3")
            for kind in ("", ".grpc")
        }
        self.port: int = ports["s3.port"]
        for name, port in ports.items():
            role = name.replace(".port", "").replace(".", "-")
            stack.callback(Path(f"/tmp/seaweedfs-{role}-{port}.sock").unlink, missing_ok=True)
        flags = {
            "dir": folder,
            "ip": "127.0.0.1",
            "ip.bind": "127.0.0.1",
            # Spares an election of 15 s.
            "master.peers": "none",
            "master.telemetry": "false",
            "master.volumeSizeLimitMB": 256,
            "volume.max": 1000,
            "volume.minFreeSpace": "100MiB",
            "s3.port.iceberg": 0,
        } | ports
        server = subprocess.Popen(
            [f"{prefix}/bin/weed", "server", "-s3", *(f"-{k}={v}" for k, v in flags.items())],
            cwd=folder,
            env=environment(f"http://127.0.0.1:{self.port}")
            | {"HOME": str(folder), "WEED_MASTER_VOLUME_GROWTH_COPY_1": "1"},
            stdout=stack.enter_context((folder / "log").open("w")),
            stderr=subprocess.STDOUT,
        )
        stack.callback(server.wait)
        stack.callback(server.kill)
        deadline = time.monotonic() + TIMEOUT
        while server.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(OSError):
                self.request("PUT", "/ready", allowed=409)
                # Once it has made a volume, it holds writes until 15 s after its start, which
                # a client that gives up within seconds would take for an outage.
                for _ in range(3):
                    self.request("PUT", "/ready/ready", body=bytes(4096))
                return
            # It has no event for being ready.
            time.sleep(0.1)
        raise RuntimeError(f"SeaweedFS does not start:\n{(folder / 'log').read_text()}")

    def request(
        self,
        method: str,
        path: str,
        query: Mapping[str, str] | None = None,
        body: bytes = b"",
        allowed: int = 200,
    ) -> bytes:
        """Signs and sends it. Raises OSError unless it succeeds or has the allowed status."""
        path = urllib.parse.quote(path)
        search = urllib.parse.urlencode(sorted((query or {}).items()), quote_via=urllib.parse.quote)
        now = datetime.datetime.now(datetime.UTC).strftime("%Y%m%dT%H%M%SZ")
        digest = hashlib.sha256(body).hexdigest()
        host = f"127.0.0.1:{self.port}"
        headers = {"host": host, "x-amz-content-sha256": digest, "x-amz-date": now}
        names, scope = ";".join(headers), f"{now[:8]}/{REGION}/s3/aws4_request"
        lines = [method, path, search, *(f"{k}:{v}" for k, v in headers.items()), "", names, digest]
        summary = hashlib.sha256("\n".join(lines).encode()).hexdigest()
        signature = f"AWS4{SECRET}".encode()
        for text in [*scope.split("/"), f"AWS4-HMAC-SHA256\n{now}\n{scope}\n{summary}"]:
            signature = hmac.digest(signature, text.encode(), "sha256")
        headers["authorization"] = (
            f"AWS4-HMAC-SHA256 Credential={KEY_ID}/{scope}, SignedHeaders={names}, "
            f"Signature={signature.hex()}"
        )
        answer, content = self.forward(method, f"{path}?{search}", headers, body)
        if answer.status >= 300 and answer.status != allowed:
            error = FileNotFoundError if answer.status == 404 else OSError
            raise error(f"{method} {path}: {answer.status} {content!r}")
        return content

    def forward(
        self, method: str, target: str, headers: Mapping[str, str], body: bytes
    ) -> tuple[http.client.HTTPResponse, bytes]:
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=TIMEOUT)
        with contextlib.closing(connection):
            connection.request(method, target, body, headers)
            answer = connection.getresponse()
            return answer, answer.read()


@dataclasses.dataclass(frozen=True)
class Answer:
    """What the proxy says in the store's place."""

    status: int
    body: bytes = b""
    headers: Mapping[str, str] = dataclasses.field(default_factory=dict)


# drop: closes the connection, and the store sees nothing.
# lose: closes it once the store has done the work.
# cut:  sends only half of the answer's body.
# hold: passes the request on once the rule is lifted, even if its client has gone.
# A number delays the request by that many seconds.
Fault = Literal["drop", "lose", "cut", "hold", "503"] | float | Answer


@dataclasses.dataclass
class Request:
    method: str
    key: str
    query: str
    headers: Mapping[str, str]  # Their names are in lower case.
    uploaded: int  # Bytes of its body.
    fault: Fault | None = None
    status: int = 0  # Until there is an answer.
    downloaded: int = 0  # Bytes of the answer's body.

    def __str__(self) -> str:
        return f"{self.method} {self.key}{'?' if self.query else ''}{self.query}"


@dataclasses.dataclass
class Rule:
    fault: Fault
    match: Callable[[Request], object]
    times: int | None
    every: int
    seen: int = 0
    hits: int = 0
    lifted: threading.Event = dataclasses.field(default_factory=threading.Event)

    def takes(self, request: Request) -> bool:
        if self.lifted.is_set() or self.hits == self.times or not self.match(request):
            return False
        self.seen += 1
        due = (self.seen - 1) % self.every == 0
        self.hits += due
        return due


class Bucket(contextlib.ExitStack):
    """A new bucket and its proxy. The methods that read and write objects go past the proxy.

    With `name`, it is one more proxy to a bucket that exists, which can cut off a single process.
    """

    def __init__(
        self,
        store: Store,
        name: str | None = None,
        tls: ssl.SSLContext | None = None,
        host: str = "127.0.0.1",
    ) -> None:
        super().__init__()
        self.store, self.name = store, name or f"test-{secrets.token_hex(6)}"
        self.requests: list[Request] = []
        self._rules: list[Rule] = []
        self._changed = threading.Condition()
        if name is None:
            store.request("PUT", f"/{self.name}")
            self.callback(store.request, "DELETE", f"/{self.name}", allowed=409)
        proxy = self.enter_context(_Proxy((host, 0), _Handler))
        proxy.bucket = self
        if tls:
            proxy.socket = tls.wrap_socket(proxy.socket, server_side=True)
        threading.Thread(target=proxy.serve_forever, args=[0.05], daemon=True).start()
        self.callback(proxy.shutdown)
        self.callback(self.heal)
        self.endpoint = f"{'https' if tls else 'http'}://{host}:{proxy.server_address[1]}"
        self.environment = environment(self.endpoint)

    def url(self, key: str = "") -> str:
        return f"s3://{self.name}/{key}"

    def put(self, key: str, content: bytes) -> str:
        self.store.request("PUT", f"/{self.name}/{key}", body=content)
        return self.url(key)

    def get(self, key: str) -> bytes:
        """Raises FileNotFoundError if there is no such object."""
        return self.store.request("GET", f"/{self.name}/{key}")

    def delete(self, key: str) -> None:
        self.store.request("DELETE", f"/{self.name}/{key}")

    def keys(self, prefix: str = "") -> list[str]:
        keys: list[str] = []
        query = {"list-type": "2", "prefix": prefix}
        while True:
            page = ElementTree.fromstring(self.store.request("GET", f"/{self.name}", query))
            keys += [key.text or "" for key in page.findall("{*}Contents/{*}Key")]
            if page.findtext("{*}IsTruncated") != "true":
                return sorted(keys)
            query["continuation-token"] = page.findtext("{*}NextContinuationToken", "")

    def open_uploads(self) -> list[str]:
        """The keys of the multipart uploads that are neither completed nor aborted."""
        page = ElementTree.fromstring(self.store.request("GET", f"/{self.name}", {"uploads": ""}))
        return sorted(key.text or "" for key in page.findall("{*}Upload/{*}Key"))

    def upload(self, folder: Path, prefix: str) -> str:
        """Copies a folder's files to PREFIX/, and returns the URL of PREFIX."""
        for path in folder.rglob("*"):
            if path.is_file():
                self.put(f"{prefix}/{path.relative_to(folder)}", path.read_bytes())
        return self.url(prefix)

    def download(self, prefix: str, folder: Path) -> Path:
        for key in self.keys(f"{prefix}/"):
            path = folder / key.removeprefix(f"{prefix}/")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(self.get(key))
        return folder

    def fail(
        self,
        fault: Fault,
        match: str | Callable[[Request], object] = "",
        times: int | None = None,
        every: int = 1,
    ) -> Rule:
        """Fails the next request that matches, and each `every`th after it, at most `times` times.

        A text is a pattern to search for in "METHOD KEY?QUERY". `rule.lifted.set()` ends the rule.
        """
        test = match if callable(match) else lambda request: re.search(match, str(request))
        rule = Rule(fault, test, times, every)
        with self._changed:
            self._rules.append(rule)
        return rule

    def heal(self) -> None:
        with self._changed:
            while self._rules:
                self._rules.pop().lifted.set()

    @contextlib.contextmanager
    def down(self, fault: Fault = "drop") -> Iterator[Rule]:
        """Fails every request meanwhile."""
        rule = self.fail(fault)
        try:
            yield rule
        finally:
            rule.lifted.set()

    def wait_until(self, condition: Callable[[], object]) -> None:
        """Tests it whenever a request arrives or is answered."""
        with self._changed:
            if not self._changed.wait_for(condition, TIMEOUT):
                raise TimeoutError(f"the last requests: {[str(r) for r in self.requests[-20:]]}")

    @property
    def uploaded(self) -> int:
        return sum(request.uploaded for request in self.requests)

    @property
    def downloaded(self) -> int:
        return sum(request.downloaded for request in self.requests)

    def _admit(self, request: Request) -> Rule | None:
        with self._changed:
            rule = next((rule for rule in self._rules if rule.takes(request)), None)
            request.fault = rule.fault if rule else None
            self.requests.append(request)
            self._changed.notify_all()
            return rule

    def _record(self, request: Request, answer: Answer) -> None:
        with self._changed:
            request.status, request.downloaded = answer.status, len(answer.body)
            self._changed.notify_all()


class _Proxy(http.server.ThreadingHTTPServer):
    request_queue_size = 128
    bucket: Bucket


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self) -> None:
        # Tests kill clients.
        with contextlib.suppress(OSError):
            super().handle()

    def _relay(self) -> None:
        bucket = cast(_Proxy, self.server).bucket
        size = int(self.headers.get("Content-Length", 0))
        body = self.rfile.read(size)
        self.close_connection = True
        if len(body) < size:
            return
        path, _, query = self.path.partition("?")
        key = urllib.parse.unquote(path[1:].partition("/")[2])
        headers = {name.lower(): value for name, value in self.headers.items()}
        request = Request(self.command, key, query, headers, size)
        rule = bucket._admit(request)
        fault = request.fault
        if fault == "drop":
            return
        if rule and (fault == "hold" or isinstance(fault, int | float)):
            rule.lifted.wait(fault if isinstance(fault, int | float) else None)
        if fault == "503":
            answer = Answer(503, b"<Error><Code>SlowDown</Code><Message>Wait</Message></Error>")
        elif isinstance(fault, Answer):
            answer = fault
        else:
            response, content = bucket.store.forward(self.command, self.path, headers, body)
            answer = Answer(response.status, content, dict(response.getheaders()))
        bucket._record(request, answer)
        if fault != "lose":
            self._send(answer, len(answer.body) // 2 if fault == "cut" else len(answer.body))
            self.close_connection = fault == "cut"

    def _send(self, answer: Answer, size: int) -> None:
        headers = {name.lower(): value for name, value in answer.headers.items()}
        headers.pop("transfer-encoding", None)
        headers.setdefault("content-length", str(len(answer.body)))
        self.send_response_only(answer.status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(answer.body[:size])

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = _relay
