"""A token alone gives mutual TLS, and a user who gives none has one of their own."""

import concurrent.futures
import contextlib
import datetime
import hashlib
import json
import os
import pwd
import re
import select
import socket
import socketserver
import ssl
import stat
import subprocess
import threading
from pathlib import Path

import grpc
import pytest
import torch
from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec
from safetensors.numpy import load_file

import accrual as client
from tests.certificates import Authority
from tests.external import (
    TINY,
    TRANSFORMER,
    example_command,
    external_job,
    fit,
    regression,
    short_text,
)
from tests.harness import BINARY, ROOT, TIMEOUT, accrual, model_bytes, require, sets, summary, train

TOKEN = "the-token-of-the-job"

pytestmark = pytest.mark.usefixtures("own_token")


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def join(**options):
    return client.join(torch.nn.Linear(3, 1), regression(), **{"server": "127.0.0.1:1"} | options)


def refusal(address, **options):
    """What the Python client is told."""
    with pytest.raises(client.RefusedError) as caught:
        fit(torch.nn.Linear(3, 1), regression(), server=address, **options)
    return str(caught.value)


def authority_key(folder):
    return x509.load_pem_x509_certificate((folder / "ca.pem").read_bytes()).public_key()


@contextlib.contextmanager
def recording(address):
    """Yields the address of a proxy for that server, and what has passed it in each direction."""
    streams = []

    class Relay(socketserver.BaseRequestHandler):
        def handle(self):
            with contextlib.suppress(OSError), socket.create_connection(address.split(":")) as far:
                ways = {self.request: (far, bytearray()), far: (self.request, bytearray())}
                streams.extend(record for _, record in ways.values())
                while True:
                    source = select.select(list(ways), [], [])[0][0]
                    if not (data := source.recv(1 << 16)):
                        return
                    ways[source][1].extend(data)
                    ways[source][0].sendall(data)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Relay) as proxy:
        proxy.daemon_threads = True
        threading.Thread(target=proxy.serve_forever, args=[0.01], daemon=True).start()
        yield f"127.0.0.1:{proxy.server_address[1]}", streams
        proxy.shutdown()


@pytest.mark.parametrize("insecure", [False, True])
@pytest.mark.parametrize("worker", ["native", "python"])
def test_neither_token_nor_weights_are_on_the_wire(
    tmp_path, small_job, cluster, start, monkeypatch, worker, insecure
):
    """All that shard 0 says to a worker and a follower. In plain text, the search finds both."""
    monkeypatch.setenv("ACCRUAL_TOKEN", TOKEN)
    monkeypatch.setenv("ACCRUAL_INSECURE", str(insecure))
    path = small_job if worker == "native" else external_job(tmp_path)
    # The last validation, or the end, has the final weights travel.
    job = cluster(path, 2, "--transport", "grpc", "--linger", 0, *sets("training.epochs=1"))
    job.serve(0).expect("listening")
    with recording(job.addresses[0]) as (proxy, streams):
        peers = ["--shard", 1, "--peers", f"{proxy},{job.addresses[1]}"]
        follower = start("server", path, "--out", job.folders[1], *peers, *job.args)
        if worker == "native":
            accrual("worker", "--server", proxy, "--lanes", 1)
        else:
            fit(torch.nn.Linear(30, 1), regression(width=30), server=proxy)
        follower.finish()
        job.leader.finish()
    assert sum(len(stream) > 0 for stream in streams) >= 4
    weights = [one.tobytes()[:16] for one in load_file(job.out / "model.safetensors").values()]
    weights = [piece for piece in weights if len(piece) == 16]
    assert any(TOKEN.encode() in stream for stream in streams) == insecure
    assert any(piece in stream for stream in streams for piece in weights) == insecure


def test_other_clients_get_in_with_the_files_of_the_token(tmp_path, serve, tools, monkeypatch):
    accrual("credentials", tmp_path / "other")
    monkeypatch.setenv("ACCRUAL_TOKEN", TOKEN)
    server, address = serve()

    manual = (ROOT / "docs/monitoring.md").read_text()
    script = re.findall(r"```sh\n(.*?)```", manual, re.DOTALL)[-1].replace("HOST:7070", address)
    (tmp_path / "token").write_text(TOKEN)
    variables = {"PATH": f"{Path(BINARY).parent}:{tools}:{os.environ['PATH']}"}
    output = subprocess.check_output(["bash", "-ec", script], cwd=tmp_path, env=variables)
    assert b'"status": "SERVING"' in output
    assert mode(tmp_path / "tls/key.pem") == 0o600

    def first_frame(identity):
        context = ssl.create_default_context(cafile=tmp_path / "tls/ca.pem")
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        context.set_alpn_protocols(["h2"])
        if identity:
            context.load_cert_chain(*(tmp_path / identity / f"{n}.pem" for n in ("cert", "key")))
        with (
            socket.create_connection(address.split(":"), TIMEOUT) as plain,
            context.wrap_socket(plain, server_hostname="accrual") as link,
        ):
            own = x509.load_der_x509_certificate(link.getpeercert(binary_form=True))
            assert own.not_valid_before_utc == datetime.datetime.fromtimestamp(0, datetime.UTC)
            assert own.not_valid_after_utc.year == 9999
            with contextlib.suppress(ssl.SSLError, ConnectionError):
                return link.recv(1)
        return b""

    assert first_frame("tls")
    for stranger in None, "other":
        assert not first_frame(stranger)
        server.expect("refused a peer that lacks the token")

    with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as plain:
        ask = plain.unary_unary("/accrual.v1.ParameterServer/GetStatus")
        with pytest.raises(grpc.RpcError, match="UNAVAILABLE"):
            ask(b"", metadata=[("authorization", f"Bearer {TOKEN}")])
    server.expect("speaks plain text .* `accrual credentials DIR`")


def test_the_authority_follows_the_recipe_of_the_protocol(tmp_path, monkeypatch):
    monkeypatch.setenv("ACCRUAL_TOKEN", TOKEN)
    accrual("credentials", tmp_path / "tls")
    secret = hashlib.scrypt(TOKEN.encode(), salt=b"accrual token 1", n=16384, r=8, p=1, dklen=32)
    key = ec.derive_private_key(int.from_bytes(secret, "big"), ec.SECP256R1())
    assert authority_key(tmp_path / "tls") == key.public_key()


def test_the_files_replace_only_their_like(tmp_path):
    for _ in range(2):
        accrual("credentials", tmp_path / "tls")
    for name in "ca.pem", "cert.pem", "key.pem":
        (folder := tmp_path / f"with {name}").mkdir()
        Authority(folder, "mine").file.rename(folder / name)
        before = (folder / name).read_bytes()
        assert "is not from this command" in accrual("credentials", folder, code=2).stderr
        assert [path.read_bytes() for path in folder.iterdir()] == [before]


def test_each_mismatch_names_its_remedy(tmp_path, serving, own_token):
    address = serving(external_job(tmp_path)).addresses[0]
    (tmp_path / "token").write_text(TOKEN)
    for options, remedy in [
        ({"token_file": tmp_path / "token"}, "the token is wrong; give the job's"),
        ({"insecure": True}, "it speaks only TLS; leave out"),
        ({"tls_ca": Authority(tmp_path, "ours").file}, "its certificate comes from a token"),
    ]:
        flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
        assert remedy in accrual("status", address, *flags, code=2).stderr
        assert remedy in accrual("worker", "--server", address, *flags, code=2).stderr
        assert remedy in refusal(address, **options)

    own_token.rename(tmp_path / "the server's")
    for told in refusal(address), accrual("status", address, code=2).stderr:
        assert f"its token is not this user's own, {own_token};" in told
        assert "For a tunnel or a container, copy that file" in told
    fit(torch.nn.Linear(3, 1), regression(), token_file=tmp_path / "the server's")


def test_plain_text_needs_insecure_at_both_ends(tmp_path, serving, own_token):
    servers = serving(external_job(tmp_path), 2, "--insecure")
    assert "it does not speak TLS" in refusal(servers.addresses[0], token=TOKEN)
    fit(torch.nn.Linear(3, 1), regression(), insecure=True)
    assert "with TLS" not in servers.leader.finish()
    assert not own_token.exists()


def test_train_passes_insecure_on_and_keeps_the_own_token_out_of_it(tmp_path, small_job, own_token):
    one_epoch = sets("training.epochs=1")
    flags = ["--insecure", "--servers", 2, *one_epoch]
    log = accrual("train", small_job, "--out", tmp_path / "plain", *flags).stderr
    command = ["--workers", 1, "--", *example_command(short_text(tmp_path, 64), *TINY)]
    log += accrual(
        "train", TRANSFORMER / "job.yaml", "--out", tmp_path / "py", *flags, *command
    ).stderr
    assert "with TLS" not in log
    assert not own_token.exists()
    assert "with TLS" in accrual("train", small_job, "--out", tmp_path / "tls", *one_epoch).stderr
    assert model_bytes(tmp_path / "tls") == model_bytes(tmp_path / "plain")


def test_processes_that_race_end_with_one_private_token(tmp_path, start, own_token):
    folders = [tmp_path / f"tls{index}" for index in range(6)]
    processes = [start("credentials", folder, umask=0) for folder in folders]
    with concurrent.futures.ThreadPoolExecutor() as pool:
        list(pool.map(lambda _: join(), range(3)))
    for process in processes:
        process.finish()
    accrual("credentials", tmp_path / "last", "--token-file", own_token)
    assert all(authority_key(folder) == authority_key(tmp_path / "last") for folder in folders)
    assert list(own_token.parent.iterdir()) == [own_token]
    assert (mode(own_token.parent), mode(own_token)) == (0o700, 0o600)


def test_a_worker_may_make_the_token_before_its_server(tmp_path, serving, own_token):
    join()
    made = own_token.read_text()
    servers = serving(external_job(tmp_path), 2)
    fit(torch.nn.Linear(3, 1), regression())
    assert summary(servers.out)["status"] == "finished"
    assert (own_token.read_text(), mode(own_token)) == (made, 0o600)


@pytest.mark.parametrize("fault", ["mode", "owner", "empty", "pipe", "no home", "relative home"])
def test_an_unusable_own_token_is_refused(tmp_path, small_job, own_token, monkeypatch, fault):
    join()
    remedy = "remove it to get a new one"
    if fault == "mode":
        own_token.chmod(0o640)
    elif fault == "owner":
        require(root=True)
        os.chown(own_token, 1, 1)
    elif fault == "empty":
        own_token.write_text("")
    elif fault == "pipe":
        own_token.unlink()
        os.mkfifo(own_token, 0o600)
    else:
        monkeypatch.setenv("HOME", str(tmp_path / "missing") if fault == "no home" else "missing")
        remedy = "set HOME"
    place = ["--out", tmp_path / "out", "--listen", "127.0.0.1:0"]
    assert remedy in accrual("server", small_job, *place, code=2).stderr
    assert remedy in accrual("status", "127.0.0.1:1", code=2).stderr
    with pytest.raises(client.UsageError, match=remedy):
        join()
    join(token=TOKEN)
    if fault == "no home":
        assert train(small_job, tmp_path / "out")["status"] == "finished"
        assert not (tmp_path / "missing").exists()


@pytest.mark.parametrize("certified", [False, True], ids=["no flags", "a certificate"])
def test_on_loopback_a_server_admits_only_its_user(tmp_path, small_job, cluster, certified):
    require("setpriv", root=True)
    ours = Authority(tmp_path, "ours")
    trust = ["--tls-ca", ours.file] if certified else []
    job = cluster(small_job, 2, *trust, *(ours.issue("server") if certified else []))
    job.serve_all()
    job.leader.expect("shard 1 joined")
    nobody = pwd.getpwnam("nobody")
    (home := tmp_path / "nobody").mkdir()
    os.chown(home, nobody.pw_uid, nobody.pw_gid)
    # The program and its libraries may lie in root's home, so nobody may read all files here.
    become = ["setpriv", f"--reuid={nobody.pw_uid}", f"--regid={nobody.pw_gid}", "--clear-groups"]
    become += ["--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"]

    def as_nobody(*args, home=home):
        variables = os.environ | {"HOME": str(home)}
        command = [*become, BINARY, *args]
        result = subprocess.run(command, env=variables, capture_output=True, timeout=TIMEOUT)
        assert (result.returncode, result.stdout) == (2, b""), result.stderr
        return result.stderr.decode()

    for address in job.addresses:
        for command in ["status", address], ["worker", "--server", address]:
            assert "its token is not this user's own" in as_nobody(*command, *trust)
            as_nobody(*command, *trust, "--insecure")
    read_only = as_nobody("status", job.addresses[0], home=tmp_path)
    assert "cannot create it: Permission denied; set HOME" in read_only

    assert json.loads(accrual("status", job.addresses[0], "--json", *trust).stdout)["workers"] == []
    job.worker(*trust).finish()
    job.leader.finish()


def test_python_proves_its_own_token_to_a_server_with_a_certificate(tmp_path, serving, own_token):
    ours = Authority(tmp_path, "ours")
    servers = serving(external_job(tmp_path), 1, *ours.issue("server"))
    own_token.rename(tmp_path / "kept")
    assert "not this user's own" in refusal(servers.addresses[0], tls_ca=ours.file)
    (tmp_path / "kept").replace(own_token)
    fit(torch.nn.Linear(3, 1), regression(), tls_ca=ours.file)
    servers.leader.finish()
