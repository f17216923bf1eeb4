"""The chart under a real API server and controllers, with the test as the node."""

import json
import signal
import subprocess
import sys
import urllib.error
import urllib.request

import pytest

from tests.cluster import kill
from tests.external import TINY, TRANSFORMER, example_command, short_text
from tests.harness import EXAMPLES, ROOT, TIMEOUT, model_bytes, require, sets, summary, train
from tests.kubernetes.control_plane import ApiError, ControlPlane, Namespace
from tests.kubernetes.node import Node
from tests.kubernetes.release import CHART, Release, create_claim, create_documented_secret

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("kubernetes")]

ENDLESS = "training.epochs=1000000"
RESUMED = r"(?s)resuming from the checkpoint of update [1-9].*epoch \d+/"
# Where no Pod may be tried again, though it could be.
RETRIES = {"servers.retries": 6, "workers.retries": 6}
# The second worker dials its own Pod, so it is still waiting for a server when the job ends.
ONE_IS_LATE = [
    "sh",
    "-c",
    "[ $JOB_COMPLETION_INDEX = 0 ] || ACCRUAL_SERVER=127.0.0.1:7070; exec accrual worker",
]


@pytest.fixture(scope="module")
def plane(tools, tmp_path_factory):
    require("openssl")
    with ControlPlane(tools, tmp_path_factory.mktemp("plane")) as plane:
        plane.start()
        yield plane


@pytest.fixture(scope="module")
def image(request, tmp_path_factory):
    require("ip", "unshare", "nsenter", "setpriv", "chroot", "hostname", root=True)
    folder = tmp_path_factory.mktemp("image")
    package = request.getfixturevalue("package")
    subprocess.run(["tar", "-C", folder, "-xf", package], check=True)
    return folder / "accrual"


@pytest.fixture
def release(image, plane, tmp_path, small_job):
    with Node(Namespace(plane), tmp_path / "node", image) as node:
        node.start()
        yield Release(node, small_job)


def all_jobs(outcome, servers):
    return dict.fromkeys([*(f"server-{shard}" for shard in range(servers)), "worker"], outcome)


def test_lost_pods_change_no_byte_of_the_model(release, small_job, tmp_path):
    node, namespace = release.node, release.namespace
    epochs = "training.epochs=40"
    release.install(
        {
            "set": [epochs],
            "servers.count": 2,
            "servers.env": [{"name": "ACCRUAL_MIN_WORKERS", "value": "3"}],
            "workers.replicas": 2,
        }
    )
    leader, follower = release.pod("server-0"), release.pod("server-1")
    # The first round waits for the third worker, so these checks do not race with the job.
    release.expect(leader, r"(?s)(\(run-worker-\S+\) joined.*){2}")
    for server in (leader, follower):
        release.expect(server, "listening on .* with TLS")
        node.wait_for(lambda s=server: s.probes.ready and s.probes.liveness.successes, "probes")
    deleted, evicted = node.pods("worker")
    assert deleted.container.execute("ls", "/etc/accrual/credentials") == b"ca.crt\ntoken\n"
    status = ["accrual", "status", f"{leader.address}:7070"]
    assert len(json.loads(deleted.container.execute(*status, "--json"))["workers"]) == 2
    page = json.loads(leader.container.execute("accrual", "status", "localhost:7070", "--json"))
    assert "/?key=" in page["monitor"]
    for variable in ("ACCRUAL_TLS_CA", "ACCRUAL_TOKEN_FILE"):
        with pytest.raises(subprocess.CalledProcessError) as refusal:
            deleted.container.execute("env", "-u", variable, *status)
        assert refusal.value.returncode == 2

    release.upgrade({"workers.replicas": 3})
    survivor = release.pod("worker", 2)
    release.expect(leader, r"epoch 2/")
    # Keeps the job from ending before shard 0 is deleted.
    survivor.container.process.send_signal(signal.SIGSTOP)
    # As on a spot node that gives no time: it is killed, and the Pod is marked as disrupted.
    evicted.container.process.send_signal(signal.SIGSTOP)
    namespace.request("DELETE", f"pods/{deleted.name}")
    eviction = {
        "apiVersion": "policy/v1",
        "kind": "Eviction",
        "metadata": {"name": evicted.name},
        "deleteOptions": {"gracePeriodSeconds": 1},
    }
    namespace.request("POST", f"pods/{evicted.name}/eviction", eviction)
    assert [release.exit_code(pod) for pod in (deleted, evicted)] == [75, 137]
    namespace.request("DELETE", f"pods/{leader.name}")
    assert release.exit_code(leader) == 75
    survivor.container.process.send_signal(signal.SIGCONT)

    assert release.outcomes() == all_jobs("Complete", servers=2)
    assert (node.pods("server-1"), len(node.pods("worker"))) == ([follower], 5)
    # Kubernetes stops the other workers as soon as one has finished.
    assert {pod.container.exit_code for pod in node.pods("worker")[2:]} <= {0, 75}
    release.expect(release.pod("server-0", 1), "resuming from the checkpoint of update [1-9]")

    release.upgrade({"reader.enabled": True})
    train(small_job, tmp_path / "local", *sets(epochs))
    assert release.fetch("model.safetensors") == model_bytes(tmp_path / "local")


def evict(namespace, pod):
    """Returns whether the budget has allowed it."""
    eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod.name}}
    try:
        namespace.request("POST", f"pods/{pod.name}/eviction", eviction)
    except ApiError as error:
        if error.code != 429:
            raise
        return False
    return True


def test_a_run_in_a_bucket_loses_no_round_with_its_leader(bucket, release, small_job, tmp_path):
    node, namespace = release.node, release.namespace
    keys = {name: text for name, text in bucket.environment.items() if "ACCESS_KEY" in name}
    namespace.request("POST", "secrets", {"metadata": {"name": "keys"}, "stringData": keys})
    settings = ["training.epochs=30", "checkpoint.every_seconds=3600"]
    # The second worker exits as if it were barred, and the third is late.
    command = [*ONE_IS_LATE[:2], "[ $JOB_COMPLETION_INDEX = 1 ] && exit 63; " + ONE_IS_LATE[2]]
    release.install(
        {
            "set": settings,
            "data.claim": "",
            "data.url": bucket.upload(small_job.parent, "data"),
            "storage.url": bucket.url("run"),
            "objectStore.endpoint": f"http://{node.expose(int(bucket.endpoint.rpartition(':')[2]))}",
            "objectStore.region": bucket.environment["AWS_REGION"],
            "objectStore.existingSecret": "keys",
            "servers.count": 2,
            "servers.standbys": 1,
            "workers.replicas": 3,
            "workers.retries": 6,
            "workers.command": command,
        }
    )
    leader, standby = release.pod("server-0"), release.pod("standby-0")
    release.expect(leader, r"epoch 1/")
    # Keeps the job from ending.
    worker = node.pods(release.expect(leader, r"\((run-worker-\S+)\) joined")[1])[0]
    worker.container.process.send_signal(signal.SIGSTOP)

    def await_budgets(*healthy):
        def counts():
            budgets = namespace.list("poddisruptionbudgets").values()
            return [
                (b["status"]["currentHealthy"], b["status"]["disruptionsAllowed"]) for b in budgets
            ]

        node.wait_for(lambda: counts() == [(count, count - 1) for count in healthy], "the budgets")

    await_budgets(2, 2)
    node.cordoned = True
    assert evict(namespace, leader)
    assert not evict(namespace, standby)
    # It is 64 if the standby has taken over before the last upload.
    code = release.exit_code(leader)
    assert code in (64, 75)
    release.expect(standby, "going on from update [1-9].* with none undone")
    await_budgets(1, 2)
    assert not evict(namespace, standby)
    node.cordoned = False
    release.expect(release.pod("server-0", 1), "ready to take over")
    await_budgets(2, 2)
    worker.container.process.send_signal(signal.SIGCONT)

    twins = {"standby-0": "Complete", "standby-1": "Complete"}
    assert release.outcomes() == all_jobs("Complete", servers=2) | twins
    ends = {"server-0": [0, code], "server-1": [0], "standby-0": [0], "standby-1": [0]}
    assert release.exit_codes() == ends | {"worker": [0, 63, 75]}
    assert not any("resuming from the checkpoint" in pod.container.log for pod in node.pods())
    train(small_job, tmp_path / "local", *sets(*settings))
    assert bucket.get("run/model.safetensors") == model_bytes(tmp_path / "local")


def test_standbys_are_refused_on_a_claim_of_one_node(plane):
    namespace = Namespace(plane)
    spec = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}}
    namespace.request("POST", "persistentvolumeclaims", {"metadata": {"name": "one"}, "spec": spec})
    create_claim(namespace, "many")
    install = ["install", "run", CHART, f"--set-file=job={EXAMPLES / 'bsp.yaml'}"]
    with pytest.raises(AssertionError, match="two nodes cannot write to the claim one"):
        namespace.helm(*install, "--set=servers.standbys=1,storage.existingClaim=one")
    namespace.helm(*install, "--set=servers.standbys=1,storage.existingClaim=many")
    assert len(namespace.list("jobs")) == 3


def code_of(url):
    try:
        with urllib.request.urlopen(url, timeout=TIMEOUT) as answer:
            return answer.status
    except urllib.error.HTTPError as error:
        return error.code


def test_a_server_is_ready_while_its_shard_can_count_on_it(small_job, twins):
    job = twins(small_job, 1, *sets(ENDLESS), "--monitor=127.0.0.1:0")
    job.launch_all()
    first, second = (server.expect(r"monitor on (\S+)")[1] + "/readyz" for server in job.servers)
    job.standby(0).expect("standing by for shard 0")
    # Without a worker there is nothing to catch up with, and so no end to the wait.
    assert [code_of(url) for url in (first, second, f"{first}?alone=0")] == [200, 503, 503]
    job.worker()
    job.standby(0).expect("ready to take over")
    assert [code_of(f"{url}?alone=0") for url in (first, second)] == [200, 200]
    kill(job.primary(0))
    job.await_takeover(0)
    waits = ["", f"?alone={TIMEOUT}", "?alone=0", "?alone=soon", "?alone=-1"]
    assert [code_of(second + wait) for wait in waits] == [200, 200, 503, 400, 400]


def test_a_server_is_alive_and_ready_during_its_last_uploads(small_job, start, bucket, tmp_path):
    upload = bucket.fail("hold", "PUT run/report.html")
    place = ["--out", bucket.url("run"), "--staging", tmp_path / "staging", "--linger=0"]
    server = start("server", small_job, *place, "--listen=127.0.0.1:0", "--monitor=127.0.0.1:0")
    monitor = server.expect(r"monitor on (\S+)")[1]
    address = server.expect(r"listening on (\S+)")[1]
    server.expect("parameters")
    assert code_of(f"{monitor}/readyz") == 200
    start("worker", "--server", address, "--lanes=1").finish()
    while code_of(f"{monitor}/healthz") == 200:
        pass
    assert [code_of(f"{monitor}/{path}") for path in ("livez", "readyz")] == [200, 200]
    upload.lifted.set()
    server.finish()


def test_python_workers_from_the_users_image(image, plane, tmp_path):
    (tmp_path / "job").mkdir()
    job, text = tmp_path / "job/job.yaml", short_text(tmp_path / "job", 64)
    job.write_text((TRANSFORMER / "job.yaml").read_text())
    epochs = "training.epochs=30"
    variables = {"PYTHONPATH": "/client", "OMP_NUM_THREADS": "1"}
    variables["ACCRUAL_BINARY"] = "/opt/accrual/bin/accrual"
    with Node(Namespace(plane), tmp_path / "node", image) as node:
        folders = {sys.prefix: "/python", ROOT / "python": "/client", TRANSFORMER: "/app"}
        node.images["mine"] = [(source, target, True) for source, target in folders.items()]
        node.start()
        release = Release(node, job)
        command = ["/python/bin/python", "/app/train.py", "--text", "/data/text", *TINY]
        release.install(
            {
                "set": [epochs],
                "workers.replicas": 1,
                "workers.image": "mine",
                "workers.command": command,
                "workers.env": [{"name": k, "value": v} for k, v in variables.items()],
            }
        )
        deleted = release.pod("worker")
        release.expect(release.pod("server-0"), r"(?s)with TLS.*epoch 1/")
        # Keeps the job from ending before the Pod is deleted.
        release.pod("server-0").container.process.send_signal(signal.SIGSTOP)
        node.namespace.request("DELETE", f"pods/{deleted.name}")
        assert release.exit_code(deleted) == 75
        release.pod("server-0").container.process.send_signal(signal.SIGCONT)
        assert release.outcomes() == all_jobs("Complete", servers=1)
        assert "'The " in release.pod("worker", 1).container.log
        train(job, tmp_path / "local", *sets(epochs), "--", *example_command(text, *TINY))
        assert model_bytes(node.claim_folder("run-server-0")) == model_bytes(tmp_path / "local")


def test_a_running_job_is_scaled_upgraded_and_uninstalled(release):
    node, namespace = release.node, release.namespace
    values = {"set": [ENDLESS], "servers.count": 2, "workers.replicas": 1}
    release.install(values)
    leader, follower = release.pod("server-0"), release.pod("server-1")
    release.expect(leader, r"epoch 1/")
    secret = namespace.list("secrets")["run-credentials"]["data"]
    jobs = namespace.list("jobs").keys()

    release.upgrade({"workers.replicas": 2})
    added = release.pod("worker", 1)
    release.expect(leader, rf"\({added.name}\) joined")
    release.upgrade({"workers.replicas": 1})
    assert release.exit_code(added) == 75
    assert namespace.list("jobs").keys() == jobs
    assert [pod for pod in node.pods() if pod.ended] == [added]

    # Its successor gets in only if those upgrades have kept the credentials.
    namespace.request("DELETE", f"pods/{follower.name}")
    assert release.exit_code(follower) == 75
    release.expect(release.pod("server-1", 1), "from update [1-9]")
    release.expect(leader, RESUMED)

    # The new server starts while the old one still holds the folder.
    leader.container.process.send_signal(signal.SIGSTOP)
    release.upgrade({"set": [ENDLESS, "checkpoint.keep=2"]})
    successor = release.pod("server-0", 1)
    release.expect(successor, "waiting up to")
    leader.container.process.send_signal(signal.SIGCONT)
    assert release.exit_code(leader) == 75
    release.expect(successor, RESUMED)
    assert namespace.list("jobs").keys().isdisjoint(jobs)
    assert namespace.list("secrets")["run-credentials"]["data"] == secret

    namespace.helm("uninstall", "run")
    node.wait_for(lambda: not namespace.list("pods"), "the Pods' deletion")
    assert release.exit_code(successor) == 75
    claims = namespace.list("persistentvolumeclaims")
    assert claims.keys() == {"data", "run-server-0", "run-server-1"}
    assert not any("deletionTimestamp" in claim["metadata"] for claim in claims.values())
    release.apply_reader(values)
    updates = json.loads(release.fetch("summary.json"))["updates"]

    release.install(values)
    release.expect(
        release.pod("server-0", 2), f"resuming from the checkpoint of update {updates:,}\n"
    )


def test_a_failed_job_leaves_no_pod_running_and_can_be_mended(release, tmp_path):
    node, namespace = release.node, release.namespace
    create_claim(namespace, "runs")
    create_documented_secret(namespace, tmp_path)
    release.install(
        RETRIES
        | {
            "set": ["optimizer.lr=1e30"],
            "servers.count": 2,
            "workers.command": ONE_IS_LATE,
            "storage.existingClaim": "runs",
            "security.existingSecret": "accrual-credentials",
        }
    )
    assert release.outcomes() == all_jobs("Failed", servers=2)
    assert release.exit_codes() == {"server-0": [1], "server-1": [1], "worker": [3, 75]}
    out = node.claim_folder("runs") / "run"
    assert summary(out)["status"] == "failed"

    release.upgrade({"set": []})
    assert release.outcomes() == all_jobs("Complete", servers=2)
    assert summary(out)["status"] == "finished"


def test_pods_that_miss_the_end_of_the_job_end_too(release):
    node, namespace = release.node, release.namespace
    release.install(RETRIES | {"servers.count": 2, "workers.command": ONE_IS_LATE})
    assert release.outcomes() == all_jobs("Complete", servers=2)
    assert release.exit_codes() == {"server-0": [0], "server-1": [0], "worker": [0, 75]}
    model = model_bytes(node.claim_folder("run-server-0"))
    release.upgrade({"workers.replicas": 3})
    assert release.outcomes() == all_jobs("Complete", servers=2)

    # Everyone starts again after the end, and shard 0 stays to tell the others.
    release.upgrade({"workers.replicas": 1, "timeouts.linger": TIMEOUT})
    for pod in (release.pod("server-1", 1), release.pod("worker", 2)):
        assert release.exit_code(pod) == 0
    leader = release.pod("server-0", 1)
    release.expect(leader, "already finished")
    namespace.request("DELETE", f"pods/{leader.name}")
    assert release.outcomes() == all_jobs("Complete", servers=2)

    release.upgrade({"timeouts.linger": 0, "timeouts.connect": 1})
    assert release.outcomes()["server-0"] == "Complete"
    # Now the others start when shard 0 has gone.
    earlier = node.pods()
    namespace.kubectl("delete", "jobs", "--selector=accrual/shard!=0")
    release.upgrade({})
    assert release.outcomes() == all_jobs("Failed", servers=2) | {"server-0": "Complete"}
    late = [pod for pod in node.pods() if pod not in earlier]
    ends = sorted((pod.name.split("-")[1], pod.container.exit_code) for pod in late)
    assert ends == [("server", 1), ("worker", 4)]
    assert model_bytes(node.claim_folder("run-server-0")) == model


def test_workers_give_up_on_a_server_that_refuses_its_job(release):
    release.install(RETRIES | {"set": ["optimizer.speed=1"], "timeouts.connect": 1})
    assert release.outcomes() == all_jobs("Failed", servers=1)
    assert release.exit_codes() == {"server-0": [2], "worker": [4, 4]}
    assert "optimizer.speed" in release.pod("server-0").container.log


def test_the_deadline_ends_jobs_whose_pods_never_start(plane):
    namespace = Namespace(plane)
    job = f"--set-file=job={EXAMPLES / 'bsp.yaml'}"
    namespace.helm("install", "run", CHART, job, "--set=timeouts.deadline=1")
    namespace.kubectl("wait", "--for=condition=Failed", "jobs", "--all", f"--timeout={TIMEOUT}s")
    reasons = [job["status"]["conditions"][-1]["reason"] for job in namespace.list("jobs").values()]
    assert reasons == ["DeadlineExceeded"] * 2
    plane.wait_for(lambda: not namespace.list("pods"), "the Pods' deletion")


def test_the_plain_manifests_make_restricted_pods(plane):
    namespace = Namespace(plane)
    folder = ROOT / "deploy/kubernetes"
    assert namespace.kubectl("apply", "--recursive", "--filename", folder).stderr == ""

    def components():
        labels = (pod["metadata"]["labels"] for pod in namespace.list("pods").values())
        return sorted(label["app.kubernetes.io/component"] for label in labels)

    plane.wait_for(lambda: components() == ["reader", "server", "worker", "worker"], "the Pods")
    bare = {"metadata": {"name": "bare"}, "spec": {"containers": [{"name": "a", "image": "a"}]}}
    with pytest.raises(ApiError, match="violates PodSecurity"):
        namespace.request("POST", "pods", bare)
