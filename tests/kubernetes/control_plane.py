"""etcd, kube-apiserver and the controllers, on free ports of loopback."""

import contextlib
import http.client
import json
import os
import secrets
import ssl
import subprocess
import time

from tests.cluster import reserve_port
from tests.harness import TIMEOUT

CONTROLLERS = "job,serviceaccount,endpointslice,garbagecollector,pvc-protection,disruption"
POLL_SECONDS = 0.1


class ApiError(Exception):
    def __init__(self, code, text):
        super().__init__(f"{code}: {text}")
        self.code = code


class ControlPlane(contextlib.ExitStack):
    def __init__(self, tools, folder):
        super().__init__()
        self._tools, self._folder = tools, folder
        self._token = secrets.token_hex(16)
        self._daemons = {}
        # With nothing of the user's, so that no command can reach a cluster of theirs.
        self._environment = {
            "PATH": f"{tools}:{os.environ['PATH']}",
            "HOME": str(folder),
            "KUBECONFIG": str(folder / "kubeconfig"),
        }

    def start(self):
        client, peer, self._port = (self._reserve_port() for _ in range(3))
        etcd = f"http://127.0.0.1:{client}"
        self._start(
            "etcd",
            *("--data-dir=etcd", "--unsafe-no-fsync", f"--listen-client-urls={etcd}"),
            *(f"--advertise-client-urls={etcd}", f"--listen-peer-urls=http://127.0.0.1:{peer}"),
        )
        self.shell("openssl genrsa -out accounts.key 2048")
        (self._folder / "tokens.csv").write_text(f"{self._token},admin,admin,system:masters\n")
        self._start(
            "kube-apiserver",
            *(f"--etcd-servers={etcd}", "--bind-address=127.0.0.1", f"--secure-port={self._port}"),
            *("--advertise-address=127.0.0.1", "--endpoint-reconciler-type=none"),
            *("--cert-dir=certs", "--token-auth-file=tokens.csv", "--authorization-mode=RBAC"),
            *("--service-cluster-ip-range=10.96.0.0/24", "--service-account-issuer=test"),
            "--service-account-key-file=accounts.key",
            "--service-account-signing-key-file=accounts.key",
        )
        self.wait_for(lambda: self._answers("/readyz"), "the API server")
        cluster = {
            "server": f"https://127.0.0.1:{self._port}",
            "certificate-authority": "certs/apiserver.crt",
        }
        kubeconfig = {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "test",
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": self._token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        }
        (self._folder / "kubeconfig").touch(0o600)
        (self._folder / "kubeconfig").write_text(json.dumps(kubeconfig))
        self._start(
            "kube-controller-manager",
            *("--kubeconfig=kubeconfig", "--secure-port=0", "--leader-elect=false"),
            f"--controllers={CONTROLLERS}",
        )

    def _reserve_port(self):
        holder, _ = reserve_port()
        return self.enter_context(holder).getsockname()[1]

    def _start(self, program, *args):
        with (self._folder / f"{program}.log").open("w") as log:
            daemon = subprocess.Popen(
                [self._tools / program, *args],
                cwd=self._folder,
                env=self._environment,
                stdout=log,
                stderr=log,
            )
        self._daemons[program] = daemon
        self.callback(daemon.wait)
        self.callback(daemon.kill)

    def _answers(self, path):
        try:
            self.request("GET", path)
        except (OSError, ApiError):
            return False
        return True

    def wait_for(self, condition, what):
        """Returns the condition's first true value."""
        deadline = time.monotonic() + TIMEOUT
        while not (value := condition()):
            for program, daemon in self._daemons.items():
                assert daemon.poll() is None, (self._folder / f"{program}.log").read_text()[-4000:]
            assert time.monotonic() < deadline, f"waited in vain for {what}"
            time.sleep(POLL_SECONDS)
        return value

    def request(self, method, path, body=None):
        trust = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        trust.load_verify_locations(self._folder / "certs/apiserver.crt")
        kind = "strategic-merge-patch+json" if method == "PATCH" else "json"
        headers = {"Authorization": f"Bearer {self._token}", "Content-Type": f"application/{kind}"}
        api = http.client.HTTPSConnection("127.0.0.1", self._port, context=trust, timeout=TIMEOUT)
        with contextlib.closing(api):
            api.request(method, path, body and json.dumps(body), headers)
            response = api.getresponse()
            text = response.read().decode()
        if response.status >= 300:
            raise ApiError(response.status, text)
        return json.loads(text) if text.startswith("{") else text

    def run(self, *command, cwd=None, **variables):
        result = subprocess.run(
            list(map(str, command)),
            cwd=cwd or self._folder,
            env=self._environment | variables,
            capture_output=True,
            text=True,
            timeout=TIMEOUT,
        )
        assert result.returncode == 0, result.stderr
        return result

    def shell(self, script, **options):
        return self.run("bash", "-euo", "pipefail", "-c", script, **options)


class Namespace:
    """A new namespace, which enforces the `restricted` Pod Security level."""

    _GROUPS = (
        ("jobs", "apis/batch/v1"),
        ("endpointslices", "apis/discovery.k8s.io/v1"),
        ("poddisruptionbudgets", "apis/policy/v1"),
    )

    def __init__(self, plane):
        self.plane = plane
        labels = {
            f"pod-security.kubernetes.io/{mode}": "restricted" for mode in ("enforce", "warn")
        }
        body = {"metadata": {"generateName": "test-", "labels": labels}}
        self.name = plane.request("POST", "/api/v1/namespaces", body)["metadata"]["name"]
        plane.wait_for(lambda: self.list("serviceaccounts"), "the controllers")

    def request(self, method, path, body=None):
        group = dict(self._GROUPS).get(path.split("/")[0], "api/v1")
        return self.plane.request(method, f"/{group}/namespaces/{self.name}/{path}", body)

    def list(self, kind):
        """Returns the objects by their names."""
        return {item["metadata"]["name"]: item for item in self.request("GET", kind)["items"]}

    def helm(self, *args):
        return self.plane.run("helm", "--namespace", self.name, *args)

    def kubectl(self, *args):
        return self.plane.run("kubectl", "--namespace", self.name, *args)
