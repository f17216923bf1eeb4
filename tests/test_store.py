"""The S3 client against a real server, with the tests that the fake in memory passes."""

import os
import subprocess

import pytest

from tests.bucket import Answer
from tests.harness import ROOT, TIMEOUT

pytestmark = pytest.mark.xdist_group("store")


@pytest.fixture(scope="module")
def program():
    subprocess.run(["scripts/bazel", "build", "//common/store:store_test"], cwd=ROOT, check=True)
    return ROOT / "bazel-bin/common/store/store_test"


def passes(program, bucket, tests):
    result = subprocess.run(
        [program, f"--gtest_filter={tests}"],
        env=os.environ | {"ACCRUAL_TEST_BUCKET": bucket.name},
        capture_output=True,
        text=True,
        timeout=TIMEOUT,
    )
    assert result.returncode == 0, result.stdout + result.stderr


def test_the_client_keeps_the_contract_through_faults(program, bucket):
    faults = ["503", "drop", "cut", "lose"]
    rules = [bucket.fail(fault, every=7 + index) for index, fault in enumerate(faults)]
    passes(program, bucket, "ObjectStoreTest.*-*.ListsMoreThanAPage")
    assert all(rule.hits > 1 for rule in rules)


@pytest.mark.parametrize("step", ["^PUT copy.*uploadId", "^POST copy.*uploadId"])
def test_an_answer_that_ends_after_its_header_is_no_success(program, bucket, step):
    rule = bucket.fail(Answer(200), step, times=1)
    passes(program, bucket, "ObjectStoreTest.KeepsCopiesAndDeletesObjects")
    assert rule.hits == 1


@pytest.mark.parametrize("match", ["", "^HEAD"], ids=["any", "head"])
def test_a_gateways_404_is_no_missing_object(program, bucket, match):
    rule = bucket.fail(Answer(404, b"404 page not found"), match, every=3)
    passes(program, bucket, "ObjectStoreTest.Keeps*:*.ReadsRanges*:*.DeletesOnly*")
    assert rule.hits > 1


def test_a_token_that_expires_later_is_waited_for(program, bucket):
    expired = Answer(400, b"<Error><Code>ExpiredToken</Code></Error>")
    rule = bucket.fail(expired, lambda _: len(bucket.requests) > 2, every=3)
    passes(program, bucket, "ObjectStoreTest.KeepsCopiesAndDeletesObjects")
    assert rule.hits > 1


def test_missing_credentials_are_sought_once(program, bucket, tmp_path, monkeypatch):
    searches = tmp_path / "searches"
    (tmp_path / "config").write_text(f"[default]\ncredential_process = echo >> {searches}\n")
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    with pytest.raises(AssertionError, match="found no credentials"):
        passes(program, bucket, "ObjectStoreTest.ListsByFolder")
    assert len(bucket.requests) > 1
    assert searches.read_text() == "\n"


@pytest.mark.slow
def test_the_client_reads_every_page(program, bucket):
    passes(program, bucket, "ObjectStoreTest.ListsMoreThanAPage")
    assert any("continuation-token" in request.query for request in bucket.requests)
