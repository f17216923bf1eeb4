"""The manual is complete, and its example works."""

import json
import re

import pytest

from tests.harness import ROOT, accrual, train

COMMANDS = re.findall(r"^  (\w+)  ", accrual("--help").stdout, re.MULTILINE)


def missing(words, page):
    text = (ROOT / "docs" / page).read_text()
    return [word for word in words if not re.search(rf"`{re.escape(word)}[` :]", text)]


def test_every_job_key_and_value_is_described():
    names = re.findall(r"(\w+) = \d+\s*[\[;]", (ROOT / "proto/job.proto").read_text())
    assert "staleness_correction" in names
    assert missing({name.lower() for name in names}, "job.md") == []


def test_every_command_and_flag_is_described():
    assert "train" in COMMANDS
    words = [f"accrual {command}" for command in COMMANDS]
    for command in COMMANDS:
        words += re.findall(r"--[a-z-]+", accrual(command, "--help").stdout)
    assert missing(words, "command-line.md") == []


def test_every_reported_key_is_described(tmp_path, small_job):
    keys = set(train(small_job, tmp_path))
    for line in (tmp_path / "metrics.jsonl").read_text().splitlines():
        keys |= json.loads(line).keys()
    assert missing(keys, "formats.md") == []


def test_every_status_key_is_described(small_job, cluster):
    job = cluster(small_job, 1, "--min-workers", 2)
    job.serve(0)
    job.worker()
    job.leader.expect("joined with")
    status = job.status()
    assert missing([*status, *status["checkpoint"], *status["workers"][0]], "command-line.md") == []


def test_the_example_job_is_valid(tmp_path):
    (job,) = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/job.md").read_text(), re.DOTALL)
    (tmp_path / "job.yaml").write_text(job)
    assert accrual("check", tmp_path / "job.yaml").stderr == ""


@pytest.mark.parametrize(
    "page", [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")], ids=lambda p: p.name
)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\(([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
