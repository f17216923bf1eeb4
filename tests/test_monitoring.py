"""Prometheus, TensorBoard and Chromium read what a job shows of itself."""

import contextlib
import hashlib
import hmac
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import urllib.error
import urllib.request

import numpy as np
import pytest
from selenium import webdriver
from selenium.webdriver.support.select import Select
from selenium.webdriver.support.wait import WebDriverWait

from tests.cluster import await_checkpoint, kill, reserve_port
from tests.harness import BINARY, ROOT, TIMEOUT, accrual, lines_of, require, sets, summary, train

ENDLESS = sets("training.epochs=1000000")
MONITOR = ["--monitor", "127.0.0.1:0"]
HOSTILE = '</script><img src=x onerror=alert(1)>"&amp;<!--\\'
HOSTILE_NAME = sets("name=" + json.dumps(HOSTILE.replace("/", "")))


def get(url, **options):
    with urllib.request.urlopen(url, timeout=TIMEOUT, **options) as response:
        return response.read().decode()


def until(condition):
    """For programs that announce nothing."""
    return WebDriverWait(None, TIMEOUT, 0.1).until(lambda _: condition())


class Browser:
    def __init__(self, driver):
        self.driver = driver

    def texts(self, selector):
        script = "return [...document.querySelectorAll(arguments[0])].map(e => e.textContent)"
        return self.driver.execute_script(script, selector)

    def curves(self, title):
        """Each as its points on the screen."""
        script = (
            "return [...document.querySelectorAll(arguments[0])].map(e => e.getAttribute('points'))"
        )
        curves = self.driver.execute_script(script, f'svg[aria-label="{title}"] polyline')
        return [np.array([p.split(",") for p in curve.split()], float) for curve in curves]

    def check_clean(self, origin=None, query=""):
        assert self.driver.get_log("browser") == []
        assert self.texts("img") == []
        assert not re.search("NaN|undefined|Infinity", " ".join(self.texts("b, svg text, .tight")))
        script = "return performance.getEntriesByType('resource').map(e => e.name)"
        loaded = set(self.driver.execute_script(script))
        assert loaded == ({f"{origin}/page.json{query}"} if origin else set())


@pytest.fixture(scope="module")
def driver():
    require("chromium", "chromedriver")
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    for flag in "headless", "no-sandbox", "disable-dev-shm-usage", "window-size=1280,1000":
        options.add_argument("--" + flag)
    options.add_argument(
        "--host-resolver-rules=MAP foreign.test 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
    )
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as chrome:
        yield chrome


@pytest.fixture
def browser(driver):
    yield Browser(driver)
    driver.get("about:blank")
    driver.get_log("browser")


def test_the_live_page_follows_the_job_and_becomes_its_report(small_job, cluster, start, browser):
    job = cluster(
        small_job, 2, *ENDLESS, *MONITOR, *HOSTILE_NAME, *sets("checkpoint.every_rounds=50")
    )
    job.serve_all()
    url, followers_url = (shard.expect(r"monitor on (\S+)")[1] for shard in job.shards)
    browser.driver.get(followers_url)
    assert "The monitor of shard 0 shows the job" in browser.texts("main")[0]
    browser.driver.get(url)
    until(lambda: browser.texts("#state") == ["waiting for workers"])

    worker = ["worker", "--server", job.addresses[0], "--lanes", 1, "--name"]
    start(*worker, HOSTILE)
    spot = start(*worker, "spot")
    until(lambda: browser.texts("#workers td:nth-child(2)") == ["working", "working"])
    kill(spot)
    job.leader.expect(r"\(spot\) left")
    # A rollback keeps only the lines from before its checkpoint began, so not that one's own.
    await_checkpoint(job.leader, job.out, len(lines_of(job.out, "checkpoint")) + 2)
    kill(job.shards[1])
    job.serve(1)
    lost = "resumed: shard 1 was lost"
    until(lambda: lost in browser.texts("#events td") and "working" in browser.texts("#workers td"))

    def check_page():
        assert browser.texts("h1") == [HOSTILE.replace("/", "")]
        assert browser.texts("#workers td:first-child") == [HOSTILE, "spot"]
        assert browser.texts("#workers td:nth-child(2)")[1] == "left"
        assert any(
            re.fullmatch(r"worker \d \(spot\) left", text) for text in browser.texts("#events td")
        )
        assert browser.texts("svg .mark.checkpoint")
        titles = ["Loss", "Accuracy", "Examples a second", "Staleness"]
        assert [len(browser.curves(title)) for title in titles] == [2, 1, 1, 1]

    check_page()
    browser.check_clean(url)
    browser.driver.get("about:blank")
    job.leader.popen.send_signal(signal.SIGTERM)
    job.leader.finish(75)
    browser.driver.get((job.out / "report.html").as_uri())
    check_page()
    assert browser.texts("#state") == ["interrupted"]
    assert f"{summary(job.out)['updates']:,}" in browser.texts(".tiles b")
    browser.check_clean()


def test_compared_runs_are_overlaid_with_their_own_values(tmp_path, small_job, browser):
    runs = [tmp_path / "bsp", tmp_path / "asp"]
    for out in runs:
        settings = [f"training.consistency={out.name}", "training.epochs=4", "optimizer.lr=0.02"]
        train(small_job, out, *HOSTILE_NAME, *sets(*settings))
    table = accrual("compare", *runs, "--html", tmp_path / "both.html").stdout
    browser.driver.get((tmp_path / "both.html").as_uri())
    labels = browser.texts("#results td:first-child")
    assert len(labels) == 2
    assert all(label in table for label in labels)
    points = np.concatenate(browser.curves("Validation loss"))
    epochs = [line for out in runs for line in lines_of(out, "epoch")]
    assert np.corrcoef(points[:, 0], [line["epoch"] for line in epochs])[0, 1] > 0.999
    assert np.corrcoef(points[:, 1], [line["validation_loss"] for line in epochs])[0, 1] < -0.999
    Select(browser.driver.find_element("tag name", "select")).select_by_value("seconds")
    points = np.concatenate(browser.curves("Validation loss"))
    assert np.corrcoef(points[:, 0], [line["training_seconds"] for line in epochs])[0, 1] > 0.999
    browser.check_clean()


def test_the_report_of_a_failed_job_says_why(tmp_path, small_job, browser):
    error = train(small_job, tmp_path, *sets("optimizer.lr=1e30"), code=1)["error"]
    browser.driver.get((tmp_path / "report.html").as_uri())
    assert browser.texts("p.bad") == [error]
    browser.check_clean()


def test_a_page_never_replaces_the_users_own_file(tmp_path, small_job):
    own = tmp_path / "report.html"
    own.write_text("mine")
    assert "is your own file" in accrual("train", small_job, "--out", tmp_path).stderr
    assert "is no page of" in accrual("compare", tmp_path, "--html", own, code=2).stderr
    assert own.read_text() == "mine"
    own.unlink()
    assert "already finished" in accrual("train", small_job, "--out", tmp_path).stderr
    assert '"status":"finished"' in own.read_text()


def test_prometheus_scrapes_every_shard(tmp_path, small_job, cluster, start, tools):
    job = cluster(small_job, 2, *ENDLESS, *MONITOR)
    job.serve_all()
    targets = [shard.expect(r"monitor on http://(\S+)")[1] for shard in job.shards]
    worker = start("worker", "--server", job.addresses[0], "--lanes", 1, "--name", HOSTILE)
    job.leader.expect("epoch 2/")
    text = get(f"http://{targets[0]}/metrics")
    manual = (ROOT / "docs/monitoring.md").read_text()
    assert [n for n in re.findall(r"# TYPE accrual_(\w+)", text) if f"`{n}`" not in manual] == []

    scrape = {"job_name": "a", "scrape_interval": "1s", "static_configs": [{"targets": targets}]}
    (tmp_path / "prometheus.yml").write_text(json.dumps({"scrape_configs": [scrape]}))
    port, address = reserve_port()
    command = [tools / "prometheus", f"--web.listen-address={address}"]
    with (
        port,
        subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as prometheus,
    ):
        try:
            next(line for line in prometheus.stderr if "ready to receive" in line)

            def query(name):
                answer = json.loads(get(f"http://{address}/api/v1/query?query={name}"))
                return answer["data"]["result"]

            def values(name):
                return [float(series["value"][1]) for series in query(name)]

            until(lambda: values("accrual_workers") == [1])
            assert [s["metric"]["worker"] for s in query("accrual_worker_lanes")] == [HOSTILE]
            kill(worker)
            job.leader.expect("no workers are left")
            until(lambda: values("accrual_updates") == [job.status()["updates"]] * 2)
            until(lambda: values("accrual_workers") == [0])
            last = lines_of(job.out, "epoch")[-1]["validation_accuracy"]
            until(lambda: values("accrual_validation_accuracy") == [pytest.approx(last)])
            assert values("accrual_examples") == [job.status()["examples"]]
        finally:
            prometheus.kill()


READ_EVENTS = """
import json, sys
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
events = EventAccumulator(sys.argv[1]).Reload()
tags = events.Tags()["scalars"]
print(json.dumps({tag: [[s.step, s.value] for s in events.Scalars(tag)] for tag in tags}))
"""


def test_tensorboard_reads_each_epoch_once_after_a_kill(tmp_path, small_job, start, tools):
    out = tmp_path / "out"
    settings = sets("training.epochs=20", "checkpoint.every_rounds=100")
    first = start("server", small_job, "--out", out, "--listen", "127.0.0.1:0", *settings)
    worker = start("worker", "--server", first.expect(r"listening on (\S+)")[1], "--lanes", 1)
    first.expect("epoch 9/")
    kill(first)
    kill(worker)
    train(small_job, out, *settings)
    command = [tools / "python", "-c", READ_EVENTS, out / "tensorboard"]
    scalars = json.loads(subprocess.check_output(command, timeout=TIMEOUT))
    assert [step for step, _ in scalars["epoch/train_loss"]] == [1001 * n for n in range(1, 21)]
    for tag, event, key in [
        ("epoch/validation_accuracy", "epoch", "validation_accuracy"),
        ("train/loss", "progress", "train_loss"),
        ("train/staleness", "progress", "staleness"),
    ]:
        expected = [[line["examples"], np.float32(line[key])] for line in lines_of(out, event)]
        assert scalars[tag] == expected
    manual = (ROOT / "docs/monitoring.md").read_text()
    assert [tag for tag in scalars if f"`{tag}`" not in manual] == []


def test_the_monitor_is_read_only_and_keeps_its_port_across_a_restart(tmp_path, small_job, start):
    job = start("train", small_job, "--out", tmp_path / "out", *ENDLESS, *MONITOR)
    url = job.expect(r"monitor on (\S+)")[1]
    job.expect("epoch 1/")
    for path, options in [("/", {"data": b""}), ("/../job.yaml", {}), ("/summary.json", {})]:
        with pytest.raises(urllib.error.HTTPError, match="404"):
            get(url + path, **options)
    taken = ["--monitor", url.removeprefix("http://")]
    log = accrual("train", small_job, "--out", tmp_path / "other", *taken, code=2).stderr
    assert "the port is already in use; choose another address with --monitor" in log
    (server,) = [pid for pid, command in job.children().items() if command == "server"]
    os.kill(server, signal.SIGKILL)
    assert job.expect(r"monitor on (\S+)")[1] == url
    job.expect(r"epoch \d+/")
    assert get(url + "/healthz") == "training\n"


def code_of(url, host):
    try:
        get(urllib.request.Request(url, headers={"Host": host}))
    except urllib.error.HTTPError as refusal:
        with refusal:
            return refusal.code
    return 200


def test_on_loopback_a_foreign_host_needs_the_key(serve):
    server, address = serve(*MONITOR)
    url = re.search(r"live page: (\S+)", accrual("status", address).stdout)[1]
    origin, key = url.split("/?key=")
    token = os.environ["ACCRUAL_TOKEN"].encode()
    secret = hashlib.scrypt(token, salt=b"accrual token 1", n=2**14, r=8, p=1, dklen=32)
    assert key == hmac.digest(secret, b"page", "sha256")[:16].hex()
    assert f"monitor on {origin}\n" in server.log
    for path in "/", "/page.json":
        for host in "localhost", "LocalHost:8080", "127.0.0.1:1", "127.1.2.3", "[::1]", "[::1]:80":
            assert code_of(origin + path, host) == 200
        for host in "a.test", "localhost.a.test", "127.0.0.1.a.test:80", "10.0.0.1", "[::2]", "":
            keys = ["", key[:-1], key + "0", key]
            codes = [code_of(f"{origin}{path}?key={one}", host) for one in keys]
            assert codes == [403, 403, 403, 200]
        assert key not in get(origin + path)
    assert [code_of(origin + path, "a.test") for path in ("/metrics", "/healthz")] == [200, 200]


def test_the_page_stays_live_with_its_key(serve, start, browser):
    _, address = serve(*MONITOR, *ENDLESS)
    url = json.loads(accrual("status", address, "--json").stdout)["monitor"]
    origin, query = url.replace("127.0.0.1", "foreign.test").rsplit("/", 1)
    browser.driver.get(f"{origin}/{query}")
    assert browser.texts("#state") == ["waiting for workers"]
    start("worker", "--server", address, "--lanes", 1)
    until(lambda: browser.texts("#state") == ["training"])
    browser.check_clean(origin, query)


FETCH = """
import http.client, sys
for path in sys.argv[1:]:
    link = http.client.HTTPConnection("10.79.0.1", 8080)
    link.request("GET", path, headers={"Host": "localhost", "X-Forwarded-For": "127.0.0.1"})
    print(link.getresponse().status)
"""


@pytest.mark.parametrize("flags", [[], ["--insecure"]], ids=["token", "no token"])
def test_beyond_loopback_the_page_needs_its_key(serve, flags, monkeypatch):
    """In a network of its own, from an address that is not of loopback."""
    require("unshare", "nsenter", "ip", root=True)
    if flags:
        monkeypatch.delenv("ACCRUAL_TOKEN")
    script = 'ip link set lo up && ip address add 10.79.0.1/32 dev lo && exec "$@"'
    prefix = ["unshare", "--net", "sh", "-c", script, "sh"]
    server, address = serve("--monitor", "[::]:8080", *flags, prefix=prefix)

    def inside(*command):
        enter = ["nsenter", f"--net=/proc/{server.pid}/ns/net"]
        return subprocess.check_output([*enter, *command], text=True, timeout=TIMEOUT)

    key = re.search(r":8080/\?key=(\w+)", inside(BINARY, "status", address, *flags))[1]
    assert key not in server.log
    paths = ["/", "/page.json", "/?key=", f"/?key={key}", "/metrics", "/healthz"]
    assert inside(sys.executable, "-c", FETCH, *paths).split() == ["403"] * 3 + ["200"] * 3


def test_the_open_paths_hold_no_path_and_no_error(tmp_path, serve, start):
    server, address = serve(*MONITOR, *ENDLESS, *sets("checkpoint.every_rounds=5"))
    origin = re.search(r"monitor on (\S+)", server.log)[1]
    start("worker", "--server", address, "--data-root", tmp_path / "nowhere").finish(2)
    start("worker", "--server", address, "--lanes", 1)
    server.expect("epoch 1/")
    (tmp_path / "out/checkpoints").rename(tmp_path / "moved")
    (tmp_path / "out/checkpoints").touch()
    error = until(lambda: json.loads(get(origin + "/page.json"))["status"]["checkpoint_error"])
    assert str(tmp_path) in error
    text = get(origin + "/metrics") + get(origin + "/healthz")
    assert "accrual_checkpoint_failing 1" in text
    assert not re.search("/|cannot|nowhere", text)


def test_a_slow_client_cannot_keep_the_server_from_ending(small_job, cluster):
    server = cluster(small_job, 1, *MONITOR).serve(0)
    host, port = server.expect(r"monitor on http://(\S+)")[1].split(":")
    with socket.create_connection((host, port)) as slow:
        slow.sendall(b"GET / HTTP/1.1\r\nX: ")
        get(f"http://{host}:{port}/healthz")
        server.popen.send_signal(signal.SIGTERM)
        # Each look sends another byte, so the client is never silent.
        with contextlib.suppress(ConnectionError):
            until(lambda: slow.send(b"x") and server.popen.poll() is not None)
    server.finish(75)
