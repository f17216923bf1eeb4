"""What the chart renders, and what it refuses."""

import re
import shutil
import subprocess

import pytest
import yaml

from tests.harness import EXAMPLES, ROOT, TIMEOUT
from tests.kubernetes.container import environment
from tests.kubernetes.release import CHART, flags

PEER = {"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": "monitoring"}}}
PYTHON = {
    "job": "{model: external, training: {slots: 8}}",
    "workers.command": ["python", "train.py", "--device", "cuda"],
}
BUCKET = {"storage.url": "s3://runs/$(POD_NAME)", "objectStore.existingSecret": "keys"}
TWINS = BUCKET | {"servers.standbys": 1}
KEYS = {"AWS_ACCESS_KEY_ID": "id", "AWS_SECRET_ACCESS_KEY": "hush"}


def run(*command):
    return subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT)


def arguments(values):
    return flags({"job": (EXAMPLES / "bsp.yaml").read_text()} | values)


@pytest.fixture
def render(tools):
    def render_objects(values):
        result = run(tools / "helm", "template", "run", CHART, *arguments(values))
        assert result.returncode == 0, result.stderr
        return list(filter(None, yaml.safe_load_all(result.stdout)))

    return render_objects


def of_kind(objects, kind):
    return [item for item in objects if item["kind"] == kind]


def pod_spec(objects, component):
    (job,) = (job for job in of_kind(objects, "Job") if component in job["metadata"]["name"])
    return job["spec"]["template"]["spec"]


def variables(spec):
    pod = {"metadata": {"name": "pod", "namespace": "space"}, "spec": spec}
    return environment(pod, {"keys": KEYS})


def selected(objects, labels):
    """The host names of the servers that have those labels."""
    pods = (job["spec"]["template"] for job in of_kind(objects, "Job"))
    return [
        p["spec"].get("hostname") for p in pods if labels.items() <= p["metadata"]["labels"].items()
    ]


def actions(objects, component):
    """What follows each exit code."""
    (job,) = (job for job in of_kind(objects, "Job") if component in job["metadata"]["name"])
    rules = job["spec"]["podFailurePolicy"]["rules"]
    return {
        c: rule["action"] for rule in rules for c in rule.get("onExitCodes", {}).get("values", [])
    }


def notes(tools, folder, values):
    # Without a cluster, Helm shows the notes only as part of a manifest.
    chart = shutil.copytree(CHART, folder / "chart")
    manifest = 'notes: {{ include "accrual/templates/NOTES.txt" . | toJson }}'
    (chart / "templates/notes.yaml").write_text(manifest)
    given = ["-s", "templates/notes.yaml", *arguments(values)]
    result = run(tools / "helm", "template", "run", chart, *given)
    assert result.returncode == 0, result.stderr
    return yaml.safe_load(result.stdout)["notes"]


def files(folder):
    return {path.relative_to(folder): path.read_text() for path in folder.rglob("*.yaml")}


def test_helm_finds_no_fault(tools):
    result = run(tools / "helm", "lint", "--strict", CHART, *arguments({}))
    assert result.returncode == 0, result.stdout


def test_the_plain_manifests_are_current_and_hold_no_secret(tmp_path):
    result = run(ROOT / "scripts/manifests.sh", tmp_path)
    assert result.returncode == 0, result.stderr
    assert files(ROOT / "deploy/kubernetes") == files(tmp_path), "run scripts/manifests.sh"
    kinds = {item["kind"] for text in files(tmp_path).values() for item in yaml.safe_load_all(text)}
    assert "Job" in kinds
    assert "Secret" not in kinds


def test_the_script_replaces_only_its_own_files(tmp_path):
    script = ROOT / "scripts/manifests.sh"
    assert run(script, tmp_path).returncode == 0
    assert run(script, tmp_path, "--set", "networkPolicy.enabled=false").returncode == 0
    assert not (tmp_path / "network-policy.yaml").exists()
    (tmp_path / "workers.yaml").write_text("mine\n")
    assert "is not from this script" in run(script, tmp_path).stderr
    assert (tmp_path / "workers.yaml").read_text() == "mine\n"


def test_every_value_is_described():
    manual = (ROOT / "docs/kubernetes.md").read_text()
    names = []
    for key, value in yaml.safe_load((CHART / "values.yaml").read_text()).items():
        nested = isinstance(value, dict) and key != "securityContext"
        names += [(f"{key}.{name}", name) for name in value] if nested else [(key, key)]
    assert [
        full for full, name in names if f"`{full}`" not in manual and f"`{name}`" not in manual
    ] == []


def test_workers_hold_gpus_unless_told_otherwise(render):
    spec = pod_spec(render({"workers.gpus": 4, "workers.resources.limits.memory": "9Gi"}), "worker")
    (worker,) = spec["containers"]
    assert worker["resources"]["limits"] == {"nvidia.com/gpu": 4, "memory": "9Gi"}
    assert (worker["image"], variables(spec)["ACCRUAL_DEVICE"]) == ("accrual:cuda", "cuda:0,1,2,3")
    shm = {"name": "shm", "emptyDir": {"medium": "Memory", "sizeLimit": "1Gi"}}
    assert shm in spec["volumes"]
    assert {"name": "shm", "mountPath": "/dev/shm"} in worker["volumeMounts"]
    assert variables(pod_spec(render({}), "worker"))["ACCRUAL_DEVICE"] == "cuda"
    (worker,) = pod_spec(render({"workers.gpus": 0}), "worker")["containers"]
    assert (worker["image"], worker["resources"].get("limits")) == ("accrual:cpu", None)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (["accrual", "worker", "--device", "cuda"], "accrual worker --device cuda:0,1"),
        (["accrual", "worker", "--device=auto"], "accrual worker --device=cuda:0,1"),
        (["sh", "-c", "exec worker --device cuda"], "sh -c exec worker --device cuda:0,1"),
        (["worker", "--name", "cuda", "--device=cuda:1,0"], "worker --name cuda --device=cuda:1,0"),
    ],
)
def test_a_device_that_names_no_gpu_becomes_the_team(render, given, expected):
    env = [{"name": "ACCRUAL_DEVICE", "value": "cuda"}, {"name": "OTHER", "value": "cuda"}]
    values = {"workers.gpus": 2, "workers.command": given, "workers.env": env}
    spec = pod_spec(render(values), "worker")
    assert " ".join(spec["containers"][0]["command"]) == expected
    assert (variables(spec)["ACCRUAL_DEVICE"], variables(spec)["OTHER"]) == ("cuda:0,1", "cuda")


@pytest.mark.parametrize(
    ("values", "pods", "gpus"),
    [
        ({}, 3, 4),
        ({"workers.podPerGpu": True}, 12, 1),
        ({"workers.gpuResource": "nvidia.com/mig-1g.10gb"}, 12, 1),
        ({"workers.gpuResource": "nvidia.com/gpu.shared"}, 12, 1),
        (PYTHON, 12, 1),
        (PYTHON | {"job": "training: {slots: 8}", "set": ["model=external"]}, 12, 1),
        (PYTHON | {"workers.podPerGpu": None}, 12, 1),
        (PYTHON | {"workers.podPerGpu": False}, 3, 4),
    ],
)
def test_gpus_that_cannot_form_a_team_get_a_pod_each(render, values, pods, gpus):
    resource = values.get("workers.gpuResource", "nvidia.com/gpu")
    asked = {"workers.replicas": 3, "workers.gpus": 4, "workers.resources.requests": {resource: 4}}
    objects = render(asked | values)
    (job,) = (job for job in of_kind(objects, "Job") if "worker" in job["metadata"]["name"])
    assert (job["spec"]["parallelism"], job["spec"]["completions"]) == (pods, pods)
    spec = pod_spec(objects, "worker")
    (worker,) = spec["containers"]
    assert [worker["resources"][kind][resource] for kind in ("requests", "limits")] == [gpus, gpus]
    assert variables(spec)["ACCRUAL_DEVICE"] == {1: "cuda", 4: "cuda:0,1,2,3"}[gpus]
    assert worker["command"] == values.get("workers.command", ["accrual", "worker"])


@pytest.mark.parametrize(
    ("values", "warning"),
    [
        ({"workers.command": ["accrual", "worker", "--device", "cuda", "--lanes", "8"]}, None),
        ({"workers.command": ["accrual", "worker", "--device", "cuda:0,1"]}, "device is cuda:0,1"),
        ({"workers.env": [{"name": "ACCRUAL_DEVICE", "value": "cpu"}]}, "device is cpu"),
        ({"workers.env": [{"name": "ACCRUAL_LANES", "value": "2"}]}, "has 2 lane(s)"),
        ({"workers.sharedMemory": "64Mi"}, "Raise workers.sharedMemory"),
        ({"workers.sharedMemory": "64Mi", "workers.gpus": 1}, None),
    ],
)
def test_the_notes_warn_of_a_team_that_cannot_use_its_gpus(tools, tmp_path, values, warning):
    text = notes(tools, tmp_path, {"workers.gpus": 4, "data.claim": "data"} | values)
    found = [warning in line for line in text.splitlines() if line.startswith("WARNING")]
    assert found == ([True] if warning else [])


def test_any_worker_command_gets_the_address_and_credentials(render):
    command = ["python", "train.py", "--note", 'a: "b" #c']
    env = [{"name": "ACCRUAL_DEVICE", "value": "cuda:1"}]
    values = {"workers.image": "mine:1", "workers.command": command, "workers.env": env}
    spec = pod_spec(render(values), "worker")
    (worker,) = spec["containers"]
    assert (worker["image"], worker["command"]) == ("mine:1", command)
    assert [entry for entry in worker["env"] if entry["name"] == "ACCRUAL_DEVICE"] == env
    assert variables(spec)["ACCRUAL_SERVER"] == "server-0.run.space.svc:7070"
    assert variables(spec).keys() >= {"ACCRUAL_TOKEN_FILE", "ACCRUAL_TLS_CA"}


def test_a_script_needs_no_job(render):
    objects = render(PYTHON | {"job": "", "workers.gpus": 2})
    (config,) = (each for each in of_kind(objects, "ConfigMap") if "job.yaml" in each["data"])
    assert yaml.safe_load(config["data"]["job.yaml"]) == {"model": "external"}
    assert (
        pod_spec(objects, "worker")["containers"][0]["resources"]["limits"]["nvidia.com/gpu"] == 1
    )


def test_the_users_text_stays_text(render):
    job = '  # {{ fail "a" }}\n  name: "$(POD_NAME)"\n  training: {slots: 2}\n'
    settings = ["data.root=$(POD_NAME)/${HOME}/$$", 'name="a", b: c']
    objects = render({"set": settings, "timeouts.connect": 10_000_000})
    found = variables(pod_spec(objects, "server"))
    assert found["ACCRUAL_SET"].splitlines() == settings
    assert found["ACCRUAL_CONNECT_TIMEOUT"] == "10000000"
    assert of_kind(render({"job": job}), "ConfigMap")[0]["data"] == {"job.yaml": job}


def test_only_scaling_and_what_pods_do_not_see_keep_the_jobs(render):
    def names(values):
        return {job["metadata"]["name"] for job in of_kind(render(values), "Job")}

    before = names({})
    assert names({"workers.replicas": 9, "reader.enabled": True, "timeouts.deadline": 9}) == before
    for change in (
        {"job": "training: {slots: 2}"},
        {"workers.image": "other"},
        {"workers.retries": 9},
        {"servers.count": 2},
    ):
        assert names(change).isdisjoint(before)


def test_security_can_be_turned_off(render):
    objects = render({"security.tls": False, "security.token": False})
    assert of_kind(objects, "Secret") == []
    for component in ("server", "worker"):
        spec = pod_spec(objects, component)
        assert [name for name in variables(spec) if "TLS" in name or "TOKEN" in name] == []
        assert [volume for volume in spec["volumes"] if "secret" in volume] == []
        assert variables(spec)["ACCRUAL_INSECURE"] == "true"


def test_without_certificates_the_token_encrypts(render):
    objects = render({"security.tls": False})
    for component in ("server", "worker"):
        names = variables(pod_spec(objects, component))
        assert [name for name in names if re.search("TLS|TOKEN|INSECURE", name)] == [
            "ACCRUAL_TOKEN_FILE"
        ]


def test_the_monitor_is_closed_to_all_but_the_named_peers(render):
    def peers(objects):
        (policy,) = of_kind(objects, "NetworkPolicy")
        return {rule["ports"][0]["port"]: rule["from"] for rule in policy["spec"]["ingress"]}

    assert list(peers(render({}))) == [7070]
    objects = render({"podMonitor.enabled": True, "networkPolicy.monitorFrom": [PEER]})
    (monitor,) = of_kind(objects, "PodMonitor")
    server = next(job for job in of_kind(objects, "Job") if "server" in job["metadata"]["name"])
    template = server["spec"]["template"]
    assert (
        monitor["spec"]["selector"]["matchLabels"].items() <= template["metadata"]["labels"].items()
    )
    ports = {
        port["name"]: port["containerPort"] for port in template["spec"]["containers"][0]["ports"]
    }
    assert peers(objects)[ports[monitor["spec"]["podMetricsEndpoints"][0]["port"]]] == [PEER]


def test_buckets_need_no_claim_and_their_keys_stay_in_the_secret(render):
    store = {"objectStore.endpoint": "https://store.test:9000", "objectStore.region": "here"}
    objects = render(BUCKET | store | {"data.url": "s3://data/mnist", "reader.enabled": True})
    assert "ersistentVolumeClaim" not in str(objects)
    server, worker = (variables(pod_spec(objects, each)) for each in ("server", "worker"))
    assert server["ACCRUAL_OUT"] == BUCKET["storage.url"]
    assert server["ACCRUAL_STAGING"].startswith("/tmp/")
    assert worker["ACCRUAL_DATA_ROOT"] == "s3://data/mnist"
    expected = KEYS | {"AWS_ENDPOINT_URL": "https://store.test:9000", "AWS_REGION": "here"}
    expected["AWS_EC2_METADATA_DISABLED"] = "true"
    for found in (server, worker):
        assert {name: text for name, text in found.items() if name.startswith("AWS_")} == expected
    assert [actions(objects, "server")[code] for code in (64, 74)] == ["Ignore", "FailJob"]
    probe = pod_spec(objects, "server")["containers"][0]["livenessProbe"]
    assert probe["httpGet"]["path"] == "/livez"


@pytest.mark.parametrize(
    ("values", "holders"),
    [
        ({}, ["server"]),
        ({"set": ["data.root=s3://data"]}, ["server", "worker"]),
        ({"objectStore.existingSecret": "", "servers.serviceAccountName": "role"}, []),
    ],
)
def test_only_pods_that_use_a_bucket_get_its_keys(render, values, holders):
    objects = render(BUCKET | values)
    assert [
        each for each in ("server", "worker") if "AWS_" in str(pod_spec(objects, each))
    ] == holders


def test_a_barred_worker_ends_only_itself(render):
    assert actions(render({}), "worker")[63] == "FailIndex"


def test_each_shard_has_a_standby_and_a_budget(render):
    objects = render(TWINS | {"servers.count": 2, "timeouts.drain": 10_000_000})
    first, second = (variables(pod_spec(objects, name)) for name in ("server-1", "standby-1"))
    assert second == first | {
        "ACCRUAL_STANDBY_FOR": "server-1.run.space.svc:7070",
        "ACCRUAL_ADVERTISE": "standby-1.run.space.svc:7070",
    }
    leaders = variables(pod_spec(objects, "worker"))["ACCRUAL_SERVER"]
    assert leaders == "server-0.run.space.svc:7070,standby-0.run.space.svc:7070"
    budgets = (budget["spec"] for budget in of_kind(objects, "PodDisruptionBudget"))
    assert [selected(objects, budget["selector"]["matchLabels"]) for budget in budgets] == [
        ["server-0", "standby-0"],
        ["server-1", "standby-1"],
    ]
    probe = pod_spec(objects, "standby-0")["containers"][0]["readinessProbe"]
    assert probe["httpGet"]["path"] == "/readyz?alone=10000000"
    services = {each["metadata"]["name"]: each["spec"] for each in of_kind(objects, "Service")}
    assert {name: selected(objects, spec["selector"]) for name, spec in services.items()} == {
        "run": ["server-0", "standby-0", "server-1", "standby-1"],
        "run-monitor": ["server-0"],
        "run-standby-monitor": ["standby-0"],
    }


@pytest.mark.parametrize(
    ("separate", "required", "preferred"),
    [(None, ["rack", "hostname"], ["zone"]), (False, ["rack"], ["hostname", "zone"])],
)
def test_twins_are_kept_apart_beside_the_users_affinity(render, separate, required, preferred):
    kind = "DuringSchedulingIgnoredDuringExecution"
    own = {"nodeAffinity": {}, "podAntiAffinity": {f"required{kind}": [{"topologyKey": "rack"}]}}
    values = {"servers.count": 2, "servers.affinity": own, "servers.separateNodes": separate}
    objects = render(TWINS | values)
    affinity = pod_spec(objects, "standby-1")["affinity"]
    assert affinity.keys() == own.keys()
    hard = affinity["podAntiAffinity"][f"required{kind}"]
    soft = [term["podAffinityTerm"] for term in affinity["podAntiAffinity"][f"preferred{kind}"]]
    places = [[term["topologyKey"].split("/")[-1] for term in terms] for terms in (hard, soft)]
    assert places == [required, preferred]
    for term in hard[1:] + soft:
        assert selected(objects, term["labelSelector"]["matchLabels"]) == ["server-1", "standby-1"]


def test_values_from_before_buckets_and_standbys_render_alike(render):
    keys = ["data.url", "storage.url", "objectStore", "timeouts.store", "timeouts.drain"]
    keys += ["servers.standbys", "servers.separateNodes"]
    old, common = dict.fromkeys(keys), {"security.existingSecret": "mine"}
    for values in (common, common | {"storage.url": "s3://runs/a", "servers.standbys": 1}):
        assert render(old | values) == render(values)


def test_the_notes_lead_to_both_twins_and_to_the_bucket(tools, tmp_path):
    text = notes(tools, tmp_path, TWINS | {"data.url": "s3://data"})
    assert "service/run-standby-monitor" in text
    assert f"accrual export '{BUCKET['storage.url']}'" in text
    assert not re.search("reader|WARNING", text)


@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        ("run", {"job": ""}, "--set-file job=job.yaml"),
        ("run", {"job": "job.yaml"}, "not the text of a job file"),
        ("run", {"job": "training: {epochs: 1}"}, "no training.slots"),
        ("run", {"job": "{model: external, training: {slots: 1}}"}, "workers.command"),
        ("run", {"worker.replicas": 3}, "worker"),
        ("run", {"workers.replicas": 0}, "replicas"),
        ("run", {"workers.podPerGpu": "always"}, "podPerGpu"),
        ("run", {"servers.count": 257}, "count"),
        ("run", {"set": ["epochs"]}, "epochs"),
        ("run", {"data.claim": "a", "data.volume": {"nfs": {}}}, "keep one"),
        ("run", {"storage.subPath": "a"}, "storage.existingClaim"),
        ("run", {"security.serverName": "a"}, "security.existingSecret"),
        ("run", {"podMonitor.enabled": True}, "networkPolicy.monitorFrom"),
        ("run", {"servers.env": [{"name": "ACCRUAL_OVERWRITE"}]}, "discard the run"),
        ("run", {"workers.env": [{"name": "POD_NAME"}]}, "sets POD_NAME itself"),
        ("run", {"servers.standbys": 1}, "set storage.url"),
        ("run", TWINS | {"servers.standbys": 2}, "standbys"),
        ("run", BUCKET | {"storage.existingClaim": "a"}, "keep one"),
        ("run", {"data.url": "s3://a", "data.claim": "a"}, "keep one"),
        ("run", {"data.url": "/data"}, "data.url must be s3://"),
        ("run", {"storage.url": "s3://id:hush@runs/a"}, "objectStore.existingSecret"),
        ("run", {"objectStore.endpoint": "https://id:hush@a.test"}, "objectStore.existingSecret"),
        (
            "run",
            BUCKET | {"servers.env": [{"name": "AWS_SECRET_ACCESS_KEY", "value": "hush"}]},
            "plain sight",
        ),
        ("a.b", {}, "host names"),
        ("a" * 41, {}, "at most 40"),
    ],
)
def test_mistakes_are_refused_before_anything_is_made(tools, name, values, message):
    result = run(tools / "helm", "template", name, CHART, *arguments(values))
    assert result.returncode != 0
    assert message in result.stderr
    assert "hush" not in result.stderr
