"""Runs a Pod's one container, as process 1 of its own namespaces, in a root folder of its own."""

import functools
import os
import re
import shlex
import subprocess
from pathlib import Path

from tests.kubernetes.network import inside, returning

# The image is the package and the host's /usr.
IMAGE_PATH = "/opt/accrual/bin:/usr/bin:/bin"
SYSTEM_FOLDERS = ["usr", "bin", "sbin", "lib", "lib64"]
DEVICES = ["null", "zero", "random", "urandom"]


def expand(text, variables):
    """Replaces $(NAME) and $$ as the kubelet does."""
    return re.sub(
        r"\$\$|\$\((\w+)\)",
        lambda match: variables.get(match[1], match[0]) if match[1] else "$",
        text,
    )


def field(pod, path):
    if match := re.fullmatch(r"metadata\.(labels|annotations)\['(.*)'\]", path):
        return pod["metadata"][match[1]][match[2]]
    return functools.reduce(dict.__getitem__, path.split("."), pod)


def environment(pod, secrets=None):
    """`secrets` has each Secret's texts by their keys."""
    variables = {}
    for entry in pod["spec"]["containers"][0].get("env", []):
        source = entry.get("valueFrom", {})
        if reference := source.get("secretKeyRef"):
            secret = secrets[reference["name"]]
            if reference["key"] in secret or not reference.get("optional"):
                variables[entry["name"]] = secret[reference["key"]]
        elif source:
            variables[entry["name"]] = field(pod, source["fieldRef"]["fieldPath"])
        else:
            variables[entry["name"]] = expand(entry.get("value", ""), variables)
    return {"PATH": IMAGE_PATH} | variables


class Container:
    def __init__(self, pod, folder, package, mounts, network, hosts, secrets):
        """`mounts` has (the host's folder, the container's, whether it is read-only)."""
        self._root, self._log = folder / "root", folder / "log"
        (self._root / "etc").mkdir(parents=True)
        for path in (self._root, self._root / "etc"):
            path.chmod(0o755)
        self._write("nsswitch.conf", "hosts: files\n")
        self.set_hosts(hosts)

        spec = pod["spec"]
        (container,) = spec["containers"]
        security = spec["securityContext"] | container["securityContext"]
        groups = f"--groups={security['fsGroup']}" if "fsGroup" in security else "--clear-groups"
        variables = environment(pod, secrets)
        self._as_user = [
            *("setpriv", f"--reuid={security['runAsUser']}", f"--regid={security['runAsGroup']}"),
            *(groups, "--no-new-privs", "--bounding-set=-all", "env", "-i"),
            *(f"{name}={value}" for name, value in variables.items()),
        ]
        command = [
            expand(word, variables) for word in container["command"] + container.get("args", [])
        ]
        self._program = Path(command[0]).name
        steps = [
            ["hostname", spec.get("hostname", pod["metadata"]["name"])],
            *self._mount([(package, "/opt/accrual", True), *mounts]),
        ]
        if security.get("readOnlyRootFilesystem"):
            steps.append(["mount", "-o", "remount,bind,ro", self._root])
        steps.append(["exec", "chroot", self._root, *self._as_user, *command])
        script = "\n".join(["umask 022", *(shlex.join(map(str, step)) for step in steps)])
        with self._log.open("w") as log, inside(network), returning("pid"):
            os.unshare(os.CLONE_NEWPID)
            self.process = subprocess.Popen(
                ["unshare", "--mount", "--uts", "--ipc", "sh", "-ec", script],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def _mount(self, mounts):
        root = self._root
        yield ["mount", "--bind", root, root]
        yield ["mkdir", root / "proc", root / "dev"]
        yield ["mount", "-t", "proc", "proc", root / "proc"]
        for name in DEVICES:
            yield ["touch", root / "dev" / name]
            yield ["mount", "--bind", f"/dev/{name}", root / "dev" / name]
        system = [Path("/", name) for name in SYSTEM_FOLDERS]
        for link in filter(Path.is_symlink, system):
            yield ["ln", "-s", link.readlink(), root / link.name]
        folders = [(path, path, True) for path in system if path.is_dir() and not path.is_symlink()]
        for source, target, read_only in folders + mounts:
            place = root / Path(target).relative_to("/")
            yield ["mkdir", "-p", place]
            yield ["mount", "-o", "bind,ro" if read_only else "bind", source, place]

    def _write(self, name, text):
        partial = self._root / "etc" / f"{name}.partial"
        partial.write_text(text)
        partial.chmod(0o644)
        partial.replace(self._root / "etc" / name)

    def set_hosts(self, text):
        self._write("hosts", text)

    @property
    def log(self):
        return self._log.read_text()

    @property
    def exit_code(self):
        code = self.process.poll()
        return 128 - code if code is not None and code < 0 else code

    def entered(self):
        """Whether its own command has begun, under its own user."""
        assert self.exit_code is None, self.log
        return Path(f"/proc/{self.process.pid}/comm").read_text().strip() == self._program

    def execute(self, *command):
        """Returns the output of what `kubectl exec` would run."""
        enter = ["nsenter", f"--target={self.process.pid}", "--mount", "--net", "--pid", "--root"]
        return subprocess.check_output([*enter, "--wd", *self._as_user, *command])
