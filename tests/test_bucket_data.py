"""Data and models in a bucket give what they give on a disk, whatever the store does meanwhile."""

import collections
import gzip
import json
import ssl
import struct
import subprocess
from urllib.parse import parse_qs

import numpy as np
import onnx
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from onnx import helper, numpy_helper
from PIL import Image

from tests.bucket import KEY_ID, SECRET, Answer, Bucket
from tests.certificates import Authority
from tests.clicks import click_job, results
from tests.harness import TIMEOUT, accrual, model_bytes, save_job, sets, train

pytestmark = pytest.mark.xdist_group("store")

ROWS, WIDTH = 48, 5
RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(ROWS, WIDTH)).astype("f4")
Y = RANDOM.integers(2, size=ROWS)
PIXELS = RANDOM.integers(256, size=(ROWS, 3, 32, 32), dtype="u1")


def job_of(folder, source, shape=(WIDTH,), epochs=2, **data):
    layers = [*["flatten"] * (len(shape) > 1), {"linear": {"name": "fc", "out_features": 2}}]
    job = {
        "model": {"input": list(shape), "layers": layers},
        "data": {"train": source, "validation_split": 0.25, "standardize": True} | data,
        "training": {"epochs": epochs, "slots": 2, "batch_size": 4},
        "optimizer": {"lr": 0.01},
    }
    return save_job(folder, job)


def npy(folder, **options):
    np.save(folder / "x.npy", X)
    np.save(folder / "y.npy", Y)
    return job_of(folder, {"features": "x.npy", "labels": "y.npy"}, **options)


def shards(folder):
    """In other types and orders, and with a feature that is far from zero."""
    far = X + np.array([1e9, 0, 0, 0, 0])
    for index, kind in enumerate([np.array, np.asfortranarray, lambda x: x.astype(">f8")]):
        np.save(folder / f"x{index}.npy", kind(far[index::3]))
        np.save(folder / f"y{index}.npy", Y[index::3])
    return job_of(folder, {"features": "x*.npy", "labels": "y?.npy"})


def idx(folder):
    (folder / "x").write_bytes(struct.pack(">5I", 0x804, *PIXELS.shape) + PIXELS.tobytes())
    labels = struct.pack(">2I", 0x801, ROWS) + Y.astype("u1").tobytes()
    (folder / "y.gz").write_bytes(gzip.compress(labels))
    return job_of(folder, {"features": "x", "labels": "y.gz"}, (3, 32, 32), augment={"flip": True})


def npz(folder):
    np.savez(folder / "data.npz", a=X, b=Y)
    return job_of(folder, {"features": "data.npz:a", "labels": "data.npz:b"})


def csv(folder):
    for index in range(2):
        (folder / f"day {index}").mkdir()
        rows = np.column_stack([X, Y])[index::2]
        options = {"fmt": "%g", "delimiter": ",", "header": "a,b,c,d,e,y", "comments": ""}
        np.savetxt(folder / f"day {index}/rows.csv.gz", rows, **options)
    return job_of(folder, {"path": "day*/*.csv.gz"})


def parquet(folder):
    (folder / "table").mkdir()
    table = pa.table([*X.T, Y], names=list("abcdey"))
    pq.write_table(table[:20], folder / "table/part-0.parquet")
    pq.write_table(table[20:], folder / "table/part-1.parquet")
    for empty in ("part-2.parquet", "_SUCCESS"):
        (folder / "table" / empty).touch()
    return job_of(folder, {"path": "table"})


def libsvm(folder):
    lines = [f"{y} {1 + row % WIDTH}:{X[row, 0]}\n" for row, y in enumerate(Y)]
    (folder / "rows.svm").write_text("".join(lines))
    return job_of(folder, {"path": "rows.svm"}, standardize=False)


def cifar(folder):
    rows = np.column_stack([Y.astype("u1"), PIXELS.reshape(ROWS, -1)])
    (folder / "batch.bin").write_bytes(rows.tobytes())
    return job_of(folder, {"path": "batch.bin"}, (3, 32, 32))


def images(folder, **options):
    """Keys sort "cat-big/" ahead of "cat/", and folders the other way round."""
    for row, (pixels, y) in enumerate(zip(PIXELS, Y, strict=True)):
        path = folder / "pets" / ["cat", "cat-big"][y] / ["", "more"][row % 2] / f"{row} é+.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels.transpose(1, 2, 0)).save(path)
    return job_of(folder, {"path": "pets"}, (3, 32, 32), augment={"flip": True}, **options)


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "job").mkdir()
    return tmp_path / "job"


@pytest.fixture
def no_room(monkeypatch):
    monkeypatch.setenv("ACCRUAL_OBJECT_CACHE_SIZE", "1")


def cached_bytes(tmp_path):
    return sum(path.stat().st_size for path in (tmp_path / "objects").glob("*.object"))


def is_row(request):
    first, _, last = request.headers.get("range", "bytes=0-0")[6:].partition("-")
    return request.key.endswith("x.npy") and int(last) + 1 - int(first) == X[0].nbytes


OTHER_FORMATS = [shards, idx, npz, csv, parquet, libsvm, cifar, images]


@pytest.mark.parametrize(
    "write", [npy, *(pytest.param(write, marks=pytest.mark.slow) for write in OTHER_FORMATS)]
)
def test_every_format_gives_the_model_of_the_disk(tmp_path, folder, bucket, monkeypatch, write):
    job = write(folder)
    train(job, tmp_path / "disk")
    root = bucket.upload(folder, "data")
    for path in [path for path in folder.rglob("*") if path.is_file() and path != job]:
        path.unlink()
    for fault, every in [("503", 13), ("drop", 17), ("cut", 19)]:
        bucket.fail(fault, every=every)
    # The cache holds nothing, and then all.
    for size in ("1", "1M"):
        monkeypatch.setenv("ACCRUAL_OBJECT_CACHE_SIZE", size)
        train(job, tmp_path / size, "--data-root", root)
        assert model_bytes(tmp_path / size) == model_bytes(tmp_path / "disk")
        assert (cached_bytes(tmp_path) > 0) == (size == "1M")


@pytest.mark.parametrize("write", [shards, images])
def test_workers_on_a_disk_and_on_a_bucket_share_a_job(
    tmp_path, folder, bucket, cluster, monkeypatch, write
):
    """The cache holds only a part of the data."""
    limit = {shards: 1000, images: 50_000}[write]
    monkeypatch.setenv("ACCRUAL_OBJECT_CACHE_SIZE", str(limit))
    servers = cluster(write(folder), 1, "--min-workers", 3)
    root = bucket.upload(folder, "data")
    servers.serve_all()
    for worker in [servers.worker(), *(servers.worker("--data-root", root) for _ in range(2))]:
        worker.finish()
    assert limit / 2 < cached_bytes(tmp_path) <= limit


def test_a_host_fetches_each_object_once_and_in_ranges(tmp_path, folder, bucket):
    np.save(folder / "x.npy", RANDOM.normal(size=(ROWS, 50_000)).astype("f4"))
    np.save(folder / "y.npy", Y)
    size = sum(path.stat().st_size for path in folder.iterdir())
    root = bucket.upload(folder, "data")
    job = job_of(folder, {"features": f"{root}/x.npy", "labels": f"{root}/y.npy"}, (50_000,))
    train(job, tmp_path / "out", "--workers", 2)
    accrual("check", job)
    gets = [request for request in bucket.requests if request.method == "GET"]
    assert sum(request.downloaded for request in gets) == size
    assert [request.status for request in gets] == [206] * 4

    bucket.put("data/y.npy", (folder / "y.npy").read_bytes()[:-8] + struct.pack("<q", 7))
    assert "holds 7" in accrual("check", job, code=2).stderr


@pytest.mark.slow
@pytest.mark.usefixtures("no_room")
def test_an_outage_is_waited_out_and_is_no_hang(tmp_path, folder, bucket, cluster):
    job = npy(folder)
    train(job, tmp_path / "disk")
    servers = cluster(job, 1, "--hang-timeout", 1)
    servers.serve_all()
    outage = bucket.fail("drop", lambda _: sum(map(is_row, bucket.requests)) >= 24)
    worker = servers.worker("--data-root", bucket.upload(folder, "data"))

    def tries():
        dropped = (request.headers["range"] for request in bucket.requests if request.fault)
        return max(collections.Counter(dropped).values(), default=0)

    # The pauses between that many take over five seconds.
    bucket.wait_until(lambda: tries() > 11)
    outage.lifted.set()
    assert worker.finish().count("the store does not answer") == 1
    assert "hung for" not in servers.leader.finish()
    assert model_bytes(servers.out) == model_bytes(tmp_path / "disk")


@pytest.mark.usefixtures("no_room")
@pytest.mark.parametrize("change", ["replaced", "deleted"])
def test_an_object_that_changes_ends_the_worker(folder, bucket, cluster, change):
    servers = cluster(npy(folder), 1)
    servers.serve_all()
    held = bucket.fail("hold", lambda request: is_row(request) and len(bucket.requests) > 30)
    worker = servers.worker("--data-root", bucket.upload(folder, "data"))
    bucket.wait_until(lambda: held.hits)
    if change == "deleted":
        bucket.delete("data/x.npy")
    else:
        bucket.put("data/x.npy", (folder / "x.npy").read_bytes()[:-4] + bytes(4))
    held.lifted.set()
    assert f"{bucket.url('data/x.npy')}: was changed or deleted" in worker.finish(2)


@pytest.mark.usefixtures("no_room")
def test_an_array_that_stays_in_the_bucket_is_checked(folder, bucket):
    job = npy(folder)
    whole = (folder / "x.npy").read_bytes()
    np.save(folder / "x.npy", np.column_stack([np.arange(ROWS), X[:, 1:]]))
    root = bucket.upload(folder, "data")
    for content, error in [
        ((folder / "x.npy").read_bytes(), "column 1 (counting from 1) only numbers the rows"),
        (whole[:-4] + struct.pack("<f", np.nan), "x.npy: row 47 (counting from 0) holds nan"),
        (whole[:-4], "x.npy: is truncated"),
    ]:
        bucket.put("data/x.npy", content)
        assert error in accrual("check", job, "--data-root", root, code=2).stderr


def test_eval_and_predict_read_buckets(tmp_path, folder, bucket):
    out = tmp_path / "out"
    root = bucket.upload(images(folder).parent, "data")
    train(folder / "job.yaml", out, *sets(f"folder={root}/jobs", "data.root=.."))
    for command in [
        ["eval", out, "--data-root", "{}"],
        ["eval", out, "--data", "{}/pets/"],
        ["eval", out, "--data", "{}/pets/*/*.png"],
        ["predict", out, "{}/pets/cat", "--raw"],
    ]:
        local, remote = (
            accrual(*(str(word).format(start) for word in command)).stdout.replace(str(start), "")
            for start in (folder, root)
        )
        assert local == remote != ""
    assert json.loads(accrual("eval", out, "--json").stdout)["rows"] == ROWS // 4


def test_a_model_starts_from_a_bucket(tmp_path, folder, bucket):
    job = npy(folder)
    graph = helper.make_graph(
        [helper.make_node("Gemm", ["x", "fc.weight", "fc.bias"], ["y"], transB=1)],
        "linear",
        [helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, ["batch", WIDTH])],
        [helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, ["batch", 2])],
        [numpy_helper.from_array(X[:2], "fc.weight"), numpy_helper.from_array(X[2, :2], "fc.bias")],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)])
    external = {"save_as_external_data": True, "location": "weights.data", "size_threshold": 0}
    onnx.save(model, folder / "model.onnx", **external)
    train(job, folder / "first")
    root = bucket.upload(folder, "models")
    for name, setting in [
        ("init", "model.init={}/first/model.safetensors"),
        ("onnx", "model={{onnx: {}/model.onnx}}"),
    ]:
        train(job, tmp_path / f"{name}-disk", *sets(setting.format(folder)))
        train(job, tmp_path / name, *sets(setting.format(root)))
        assert model_bytes(tmp_path / name) == model_bytes(tmp_path / f"{name}-disk")
    bucket.delete("models/weights.data")
    error = accrual("check", job, *sets(setting.format(root)), code=2).stderr
    assert f"{root}/weights.data: does not exist" in error


def test_tables_start_from_a_bucket(tmp_path, folder, bucket):
    job = click_job(folder, rows=200)
    train(job, folder / "first")
    for name, start in [("disk", folder), ("bucket", bucket.upload(folder, "models"))]:
        train(job, tmp_path / name, *sets(f"model.init={start}/first/model.safetensors"))
    assert results(tmp_path / "bucket") == results(tmp_path / "disk")
    table = next(key for key in bucket.keys("models/first/tables/") if key.endswith("tensors"))
    bucket.put(table, bucket.get(table)[:-4] + b"flip")
    for part in ("model.safetensors", "tables"):
        assert table in accrual("verify", bucket.url(f"models/first/{part}"), code=1).stdout
    listed = {parse_qs(each.query)["prefix"][0] for each in bucket.requests if not each.key}
    assert listed
    assert all(each.startswith(("models/first/model.", "models/first/tables")) for each in listed)


@pytest.mark.slow
def test_errors_name_the_remedy_and_no_credentials(folder, bucket, monkeypatch):
    job = npy(folder)
    root = bucket.upload(folder, "data")

    def error(*args, code=2, **variables):
        with monkeypatch.context() as patch:
            for name, value in variables.items():
                patch.setenv(name, value)
            log = accrual("check", job, *(args or ["--data-root", root]), code=code).stderr
        assert SECRET not in log
        assert KEY_ID not in log
        return log

    assert "s3://no-such/x.npy: there is no such bucket" in error("--data-root", "s3://no-such")
    assert "x.npy: does not exist; check the path\n" in error("--data-root", bucket.url("other"))
    assert "matches no file" in error(*sets(f"data.train.features={root}/*.npz"))
    assert "is a folder" in error(*sets(f"data.train.features={root}"))
    assert "the credentials are wrong" in error(AWS_SECRET_ACCESS_KEY="wrong")
    assert "found no credentials" in error(AWS_ACCESS_KEY_ID="", AWS_SECRET_ACCESS_KEY="")
    assert "must be http://HOST" in error(AWS_ENDPOINT_URL_S3=bucket.endpoint.partition("//")[2])
    assert "is not a size" in error(ACCRUAL_OBJECT_CACHE_SIZE="much")
    assert "set ACCRUAL_OBJECT_CACHE" in error(ACCRUAL_OBJECT_CACHE=str(job))
    url = f"s3://{KEY_ID}:{SECRET}@{bucket.name}/data"
    for args in (["--data-root", url], sets(f"data.root={url}"), sets(f"unknown=[{url}")):
        assert "must not hold credentials" in error(*args)
    assert "must not hold credentials" in error(*sets("data.root='${URL}'"), URL=url)

    quoting = f"<Error><Code>Bad</Code><Message>no {KEY_ID} here</Message></Error>".encode()
    with bucket.down(Answer(400, quoting)):
        assert "no [hidden] here" in error()
    with bucket.down("hold"):
        assert "the store does not answer" in error(code=1)


def test_the_client_follows_a_bucket_to_its_region(folder, bucket):
    moved = Answer(301, headers={"x-amz-bucket-region": "eu-north-1"})
    rule = bucket.fail(moved, lambda request: "eu-north-1" not in request.headers["authorization"])
    accrual("check", npy(folder), "--data-root", bucket.upload(folder, "data"))
    assert rule.hits == 1


def test_a_profile_gives_the_credentials(tmp_path, folder, bucket, monkeypatch):
    keys = f"[mine]\naws_access_key_id = {KEY_ID}\naws_secret_access_key = {SECRET}\n"
    (tmp_path / "keys").write_text(keys)
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_PROFILE", "mine")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "keys"))
    assert (
        "36 rows" in accrual("check", npy(folder), "--data-root", bucket.upload(folder, "d")).stdout
    )


@pytest.mark.slow
def test_the_package_checks_certificates(tmp_path, folder, bucket, package, monkeypatch):
    subprocess.run(["tar", "-C", tmp_path, "-xf", package], check=True)
    assert "BEGIN CERTIFICATE" in (tmp_path / "accrual/lib/cacert.pem").read_text()
    job = npy(folder)
    command = [tmp_path / "accrual/bin/accrual", "check", job]
    command += ["--data-root", bucket.upload(folder, "data")]

    def check():
        return subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT)

    authority = Authority(tmp_path, "authority")
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(*authority.issue("store")[1::2])
    with Bucket(bucket.store, bucket.name, tls) as secure:
        monkeypatch.setenv("AWS_ENDPOINT_URL", secure.endpoint)
        assert "cannot trust the store's certificate (curlCode: 60" in check().stderr
        monkeypatch.setenv("AWS_CA_BUNDLE", str(authority.file))
        assert "36 rows" in check().stdout
        (tmp_path / "accrual/bin/libaccrual_s3.so").unlink()
        assert "to use s3://, install the whole package" in check().stderr
