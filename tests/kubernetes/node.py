"""Does the scheduler's, the kubelet's and the DNS server's part for one namespace."""

import base64
import contextlib
import datetime
import math
import signal
import threading
import time

from tests.kubernetes import volumes
from tests.kubernetes.container import Container
from tests.kubernetes.control_plane import POLL_SECONDS, ApiError
from tests.kubernetes.network import Network, Relay, inside
from tests.kubernetes.probes import Probes


def now():
    return datetime.datetime.now(datetime.UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


class Pod:
    """A Pod that this node has started, which is remembered after its deletion."""

    def __init__(self, manifest, container, network, address):
        self.manifest, self.container = manifest, container
        self.network, self.address = network, address
        self.name = manifest["metadata"]["name"]
        self.probes = Probes(manifest["spec"]["containers"][0], address)
        self.reported = None
        self.ended = False
        self._started_at = now()
        self._kill_at = math.inf

    def terminate(self, grace_seconds):
        if self._kill_at == math.inf:
            self.container.process.send_signal(signal.SIGTERM)
        self._kill_at = min(self._kill_at, time.monotonic() + grace_seconds)
        if time.monotonic() >= self._kill_at:
            self.container.process.kill()

    def status(self, code, ready):
        spec = self.manifest["spec"]["containers"][0]
        state = {"running": {"startedAt": self._started_at}}
        if code is not None:
            state = {"running": None, "terminated": {"exitCode": code, "finishedAt": now()}}
        return {
            "phase": {None: "Running", 0: "Succeeded"}.get(code, "Failed"),
            "podIP": self.address,
            "podIPs": [{"ip": self.address}],
            "conditions": [{"type": "Ready", "status": str(ready)}],
            "containerStatuses": [
                {"name": spec["name"], "image": spec["image"], "ready": ready, "state": state}
            ],
        }


class Node(contextlib.ExitStack):
    def __init__(self, namespace, folder, package):
        super().__init__()
        self.namespace, self._folder, self._package = namespace, folder, package
        # By an image's name: what it has besides the package, as mounts.
        self.images = {}
        # While it is, new Pods stay pending.
        self.cordoned = False
        self._pods = {}
        self._hosts = ""
        self._failure = None
        self._stop = threading.Event()

    def start(self):
        node = {"metadata": {"name": self.namespace.name}}
        self.namespace.plane.request("POST", "/api/v1/nodes", node)
        self._network = self.enter_context(Network())
        self.callback(self._kill_all)
        thread = threading.Thread(target=self._run, daemon=True)
        thread.start()
        self.callback(thread.join)
        self.callback(self._stop.set)

    def pods(self, part=""):
        """Those with that in their name, oldest first."""
        return [pod for pod in list(self._pods.values()) if part in pod.name]

    def expose(self, port):
        """Returns the address at which Pods reach that port of the host's loopback."""
        self.enter_context(Relay(self._network.node, self._network.address, port))
        return f"{self._network.address}:{port}"

    def claim_folder(self, name):
        claim = self.namespace.request("GET", f"persistentvolumeclaims/{name}")
        return self._folder / "claims" / claim["metadata"]["uid"]

    def wait_for(self, condition, what):
        def check():
            if self._failure:
                raise self._failure
            return condition()

        return self.namespace.plane.wait_for(check, what)

    def _kill_all(self):
        for pod in self.pods():
            pod.container.process.kill()
            pod.container.process.wait()
            # pytest shows this if the test has failed.
            print(
                f"--- {pod.name}, exit code {pod.container.exit_code}\n{pod.container.log[-3000:]}"
            )

    def _run(self):
        try:
            while not self._stop.wait(POLL_SECONDS):
                self._publish_names()
                for manifest in self.namespace.list("pods").values():
                    self._sync(manifest)
        except BaseException as failure:
            self._failure = failure

    def _publish_names(self):
        """Gives the ready endpoints of headless Services their names, in every hosts file."""
        lines = ["127.0.0.1 localhost\n"]
        for group in self.namespace.list("endpointslices").values():
            labels = group["metadata"]["labels"]
            if "service.kubernetes.io/headless" not in labels:
                continue
            domain = f"{labels['kubernetes.io/service-name']}.{self.namespace.name}.svc"
            for endpoint in group.get("endpoints") or []:
                if endpoint["conditions"]["ready"] and "hostname" in endpoint:
                    name = f"{endpoint['hostname']}.{domain}"
                    lines.append(f"{endpoint['addresses'][0]} {name}.cluster.local {name}\n")
        if (hosts := "".join(lines)) != self._hosts:
            self._hosts = hosts
            for pod in self.pods():
                pod.container.set_hosts(hosts)

    def _sync(self, manifest):
        metadata = manifest["metadata"]
        path = f"pods/{metadata['name']}"
        grace = metadata.get("deletionGracePeriodSeconds")
        pod = self._pods.get(metadata["uid"])
        if not pod:
            if grace is not None or self.cordoned or not self._bind(path, metadata["name"]):
                return
            pod = self._pods[metadata["uid"]] = self._launch(manifest)
        if not pod.ended:
            self._tend(pod, path, grace)
        if pod.ended and grace:
            self._unless_gone("DELETE", path, {"gracePeriodSeconds": 0})

    def _unless_gone(self, method, path, body):
        """Returns nothing if the Pod has been deleted since it was listed."""
        try:
            return self.namespace.request(method, path, body)
        except ApiError as error:
            if error.code not in (404, 409):
                raise
            return None

    def _bind(self, path, name):
        binding = {"metadata": {"name": name}, "target": {"name": self.namespace.name}}
        return self._unless_gone("POST", f"{path}/binding", binding)

    def _launch(self, manifest):
        folder = self._folder / "pods" / manifest["metadata"]["uid"]
        mounts = volumes.mounts(
            self.namespace, manifest, folder / "volumes", self._folder / "claims"
        )
        mounts += self.images.get(manifest["spec"]["containers"][0]["image"], [])
        network, address = self._network.attach()
        secrets = {
            name: {key: base64.b64decode(text).decode() for key, text in secret["data"].items()}
            for name, secret in self.namespace.list("secrets").items()
            if secret["type"] == "Opaque"
        }
        container = Container(
            manifest, folder, self._package, mounts, network, self._hosts, secrets
        )
        return Pod(manifest, container, network, address)

    def _tend(self, pod, path, grace):
        code = pod.container.exit_code
        if code is not None:
            self._network.detach(pod.network)
        elif grace is not None:
            pod.terminate(grace)
        elif pod.probes.dead:
            pod.terminate(pod.manifest["spec"]["terminationGracePeriodSeconds"])
        else:
            with inside(self._network.node):
                pod.probes.run_if_due()
        state = (code, code is None and pod.probes.ready)
        if state != pod.reported:
            self._unless_gone("PATCH", f"{path}/status", {"status": pod.status(*state)})
            pod.reported = state
        pod.ended = code is not None
