"""Only those with the job's credentials get in, and a refusal never harms the job."""

import contextlib
import json
import os
import socket
import socketserver
import ssl
import subprocess
import threading
from pathlib import Path

import pytest
from cryptography.hazmat.primitives.asymmetric import rsa

from tests.certificates import Authority
from tests.harness import ROOT, TIMEOUT, accrual, model_bytes, sets, train

TOKEN = "the-token-of-the-job"
pytestmark = pytest.mark.usefixtures("own_token")
ENDLESS = sets("training.epochs=1000000")


def with_token(token=TOKEN):
    return {"env": {**os.environ, "ACCRUAL_TOKEN": token}}


def refusal(address, *args, **options):
    """What a worker is told. `status` must be told the same."""
    told = accrual("status", address, *args, code=2, **options).stderr
    worker = accrual("worker", "--server", address, *args, code=2, **options).stderr
    assert told.rpartition(f"{address}: ")[2] in worker
    return told


@pytest.fixture
def authority(tmp_path):
    return Authority(tmp_path, "ours")


@pytest.fixture
def token_file(tmp_path):
    (tmp_path / "token").write_text(TOKEN + "\n")
    return ["--token-file", tmp_path / "token"]


def test_strangers_are_refused_by_every_shard_and_the_model_is_the_same(
    tmp_path, small_job, start, cluster, authority, token_file
):
    trust = ["--tls-ca", authority.file]
    own = Authority(tmp_path, "intermediate", parent=authority).issue("worker")
    guard = [*token_file, *trust, *authority.issue("server"), "--tls-client-ca", authority.file]
    job = cluster(small_job, 2, "--min-workers", 2, *guard)
    job.serve_all()
    good = ["worker", "--server", job.addresses[0], "--lanes", 1, *trust, *own]
    workers = [start(*good, *token_file)]
    job.leader.expect("joined with")

    foreign = Authority(tmp_path, "foreign")
    lapsed = Authority(tmp_path, "lapsed", days=-1, parent=authority)
    for address in job.addresses:
        assert "a token is needed" in refusal(address, *trust, *own)
        assert "the token is wrong" in refusal(address, *trust, *own, **with_token(TOKEN[:-1]))
        assert "a certificate of its own; give --tls-ca" in refusal(address, *token_file)
        assert "it speaks only TLS; give --tls-ca" in refusal(address, *token_file, "--insecure")
        assert "demands a client certificate" in refusal(address, *token_file, *trust)
        for issuer in foreign, lapsed:
            told = refusal(address, *token_file, *trust, *issuer.issue("stranger"))
            assert "it refuses --tls-cert" in told
        told = refusal(address, *token_file, "--tls-ca", foreign.file, *own)
        assert "give --tls-ca the authority that signed it" in told
        told = refusal(address, *token_file, *trust, *own, "--tls-server-name", "other")
        assert "hostname mismatch" in told
        accrual("status", address, *token_file, *trust, *own, "--tls-server-name", "server")

    workers.append(start(*good, **with_token()))
    logs = [process.finish() for process in [*job.shards, *workers]]
    assert "refused a call with a wrong token" in logs[0]
    train(small_job, tmp_path / "alone")
    assert model_bytes(job.out) == model_bytes(tmp_path / "alone")
    stored = [path.read_bytes() for path in job.out.rglob("*") if path.is_file()]
    assert not any(TOKEN[:-1].encode() in text for text in [*stored, *map(str.encode, logs)])


def test_a_follower_needs_the_token_too(small_job, cluster, token_file):
    job = cluster(small_job, 2)
    job.serve(0, *token_file)
    assert "its token is not this user's own" in job.serve(1).finish(2)
    job.serve(1, *token_file)
    job.leader.expect("shard 1 joined")


def test_a_client_that_wants_tls_never_falls_back(serve, authority):
    _, address = serve("--insecure")
    for flags in [], ["--tls-ca", authority.file], ["--tls-ca", authority.file, "--insecure"]:
        assert "it does not speak TLS" in refusal(address, *flags)
    assert "start it without --insecure" in refusal(address, **with_token())


def test_a_name_counts_only_where_grpc_looks_for_it(serve, authority):
    _, address = serve(*authority.issue("server", dns=False))
    told = refusal(address, "--tls-ca", authority.file, "--tls-server-name", "server")
    assert "hostname mismatch" in told


def test_a_proxy_whose_server_is_away_is_no_refusal(tmp_path, authority):
    """It has the job's certificate only for those who ask for it by name."""
    contexts = [ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER) for _ in range(2)]
    issuers = Authority(tmp_path, "foreign"), authority
    for context, issuer, name in zip(contexts, issuers, ["default", "server"], strict=True):
        context.load_cert_chain(*issuer.issue(name)[1::2])

    def route(connection, name, _):
        connection.context = contexts[name == "server"]

    class Proxy(socketserver.BaseRequestHandler):
        def handle(self):
            with contextlib.suppress(OSError):
                contexts[0].wrap_socket(self.request, server_side=True).close()

    contexts[0].sni_callback = route
    with socketserver.TCPServer(("127.0.0.1", 0), Proxy) as proxy:
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        address = f"127.0.0.1:{proxy.server_address[1]}"
        trust = ["--tls-ca", authority.file, "--tls-server-name", "server"]
        assert "no server answers" in accrual("status", address, *trust, code=1).stderr
        proxy.shutdown()


def test_an_expired_certificate_is_refused(tmp_path, small_job, serve, authority):
    expired = authority.issue("expired", days=-1)
    result = accrual("server", small_job, "--out", tmp_path / "none", *expired, code=2)
    assert "the certificate expired on" in result.stderr
    assert not (tmp_path / "none").exists()
    _, address = serve(*Authority(tmp_path, "lapsed", days=-1, parent=authority).issue("server"))
    trust = ["--tls-ca", authority.file]
    assert "certificate has expired" in refusal(address, *trust)
    assert "the certificate expired on" in refusal(address, *trust, *expired)


def test_the_server_itself_refuses_an_expired_certificate(serve, authority, tools):
    """Our own client would not even offer one."""
    _, address = serve(*authority.issue("server"), "--tls-client-ca", authority.file)

    def lists_services(days):
        _, certificate, _, key = authority.issue("client", days)
        flags = ["-cacert", authority.file, "-cert", certificate, "-key", key]
        command = [tools / "grpcurl", *flags, "-connect-timeout", "3", address, "list"]
        return subprocess.run(command, capture_output=True, timeout=TIMEOUT).returncode == 0

    assert not lists_services(days=-1)
    assert lists_services(days=1)


def test_bad_messages_are_refused_while_the_job_trains(serve, start, tools, tmp_path):
    server, address = serve(*ENDLESS, **with_token())
    start("worker", "--server", address, "--lanes", 1, **with_token())
    server.expect(r"epoch 1/")
    accrual("credentials", tmp_path / "tls", **with_token())
    client = [tools / "python", ROOT / "tests/raw_client.py", address, tmp_path / "tls"]
    results = json.loads(subprocess.check_output(client, timeout=TIMEOUT))
    expected = {
        "malformed": "INVALID_ARGUMENT: the message is malformed",
        "malformed later": "INVALID_ARGUMENT: the message is malformed",
        "not UTF-8": "INVALID_ARGUMENT: the message is malformed",
        "malformed status": "INVALID_ARGUMENT: the message is malformed",
        "no hello": "FAILED_PRECONDITION: a stream must start with Hello",
        "oversized": "RESOURCE_EXHAUSTED: SERVER: Received message larger than max",
        "oversized status": "RESOURCE_EXHAUSTED: SERVER: Received message larger than max",
        "compressed": "UNIMPLEMENTED: Compression algorithm 'gzip' is disabled",
        "long header": "RESOURCE_EXHAUSTED: ",
        "16th stream": "OK",
        "17th stream": "DEADLINE_EXCEEDED",
    }
    assert {case: results[case][: len(text)] for case, text in expected.items()} == expected, (
        results
    )
    host, port = address.split(":")
    with socket.create_connection((host, port), TIMEOUT) as garbage:
        garbage.sendall(b"GET / HTTP/1.1\r\n\r\n" + bytes(100))
        while garbage.recv(4096):
            pass
    status = json.loads(accrual("status", address, "--json", **with_token()).stdout)
    server.expect(rf"epoch {status['epoch'] + 1}/")
    assert "worker 0" not in server.log.partition("epoch 1/")[2]


def test_connections_beyond_the_limit_are_closed(serve):
    _, address = serve("--max-connections", 2, "--insecure")
    host, port = address.split(":")
    with (
        socket.create_connection((host, port), TIMEOUT) as first,
        socket.create_connection((host, port), TIMEOUT) as second,
    ):
        assert first.recv(1)
        assert second.recv(1)
        with socket.create_connection((host, port), TIMEOUT) as third:
            assert third.recv(1) == b""
        # Neither has said anything, so the server ends them and has room again.
        for silent in first, second:
            while silent.recv(4096):
                pass
    accrual("status", address, "--insecure")


def test_under_insecure_a_token_goes_with_every_call(serve, tools):
    _, address = serve("--insecure", **with_token())

    def grpcurl(*args, token=TOKEN):
        command = [tools / "grpcurl", "-plaintext", "-H", f"authorization: Bearer {token}", address]
        result = subprocess.run([*command, *args], capture_output=True, text=True, timeout=TIMEOUT)
        return result.stdout + result.stderr

    assert "accrual.v1.ParameterServer\n" in grpcurl("list")
    assert json.loads(grpcurl("grpc.health.v1.Health/Check")) == {"status": "SERVING"}
    status = json.loads(grpcurl("accrual.v1.ParameterServer/GetStatus"))
    assert status["state"] == "waiting for workers"
    assert "the token is wrong" in grpcurl("list", token="another")


@pytest.mark.parametrize("address", ["0.0.0.0:0", "[::]:0", "0:0"])
def test_no_server_faces_a_network_unguarded(tmp_path, small_job, authority, address):
    for tls in [], authority.issue("server"):
        place = ["--out", tmp_path / "out", "--listen", address]
        result = accrual("server", small_job, *place, *tls, code=2)
        assert "could join the job and change its model; give --token-file" in result.stderr
    assert not (tmp_path / "out").exists()


def test_insecure_is_a_choice_that_is_warned_of(tmp_path, small_job):
    place = ["--out", tmp_path, "--listen", "0.0.0.0:0", "--worker-timeout", 0, "--linger", 0]
    log = accrual("server", small_job, *place, "--insecure", code=1).stderr
    assert "whoever can reach this port can join" in log
    log = accrual("server", small_job, *place, "--insecure", code=1, **with_token()).stderr
    assert "not encrypted, nor is the token" in log
    assert "warning" not in accrual("server", small_job, *place, code=1, **with_token()).stderr


def test_train_lets_only_its_user_join(tmp_path, small_job, start, own_token):
    job = start("train", small_job, "--out", tmp_path / "out", *ENDLESS)
    address = job.expect(r"listening on (\S+)")[1]
    job.expect("epoch 1/")
    token = own_token.read_text().strip()
    assert not any(token in Path(f"/proc/{pid}/cmdline").read_text() for pid in job.children())
    assert "the token is wrong" in refusal(address, **with_token())
    accrual("status", address)


def test_train_takes_a_token_from_its_user(tmp_path, small_job, start, token_file):
    job = start("train", small_job, "--out", tmp_path / "out", *ENDLESS, *token_file)
    accrual("status", job.expect(r"listening on (\S+)")[1], *token_file)


def test_credentials_that_cannot_work_are_named(tmp_path, small_job, authority):
    _, certificate, _, key = authority.issue("one")
    other_key = authority.issue("two")[3]
    (tmp_path / "short").write_text("secret")
    (tmp_path / "wide").write_text(TOKEN, encoding="utf-16")
    (tmp_path / "torn").write_text(certificate.read_text()[:200])
    pair = ["--tls-cert", certificate, "--tls-key", key]
    follower = ["--shard", 1, "--peers", "127.0.0.1:0,127.0.0.1:0"]
    for flags, message in [
        (["--token-file", tmp_path / "short"], "a token is one word of 16 to 1024"),
        (["--token-file", "secret"], "give the path of a file, and not its content"),
        (["--tls-cert", certificate, "--tls-key", "secret"], "and not its content"),
        (["--token", "secret"], "use --token-file or ACCRUAL_TOKEN"),
        (["--token=secret"], "use --token-file or ACCRUAL_TOKEN"),
        (["--token-file", tmp_path / "wide"], "is UTF-16; save it as UTF-8"),
        (authority.issue("weak", key=rsa.generate_private_key(65537, 1024)), "key too small"),
        (["--tls-cert", certificate], "--tls-cert and --tls-key together"),
        (["--tls-cert", certificate, "--tls-key", other_key], "is not for the key"),
        (["--tls-cert", key, "--tls-key", key], "holds no certificate"),
        (["--tls-cert", certificate, "--tls-key", certificate], "holds no private key"),
        ([*pair, "--tls-client-ca", tmp_path / "torn"], "holds no certificate, or a damaged one"),
        (["--tls-client-ca", authority.file], "needs --tls-cert and --tls-key"),
        ([*pair, *follower], "TLS needs --tls-ca"),
    ]:
        log = accrual("server", small_job, "--out", tmp_path / "out", *flags, code=2).stderr
        assert message in log
        assert "secret" not in log
