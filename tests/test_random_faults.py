"""A short part of bench.faults."""

import contextlib
import os
import signal
import sys

import pytest

from tests.harness import ROOT, require


@pytest.mark.slow
def test_random_faults_change_no_model_and_accuse_no_worker(start, tmp_path):
    require("ip", "nsenter", "unshare", root=True)
    # Seeds 0 to 3 have every kind of job, and a folder and a bucket with and without standbys.
    flags = ["--seed=0", "--side-by-side=4", "--faults=60", "--patience=400", f"--logs={tmp_path}"]
    bench = start("-m", "bench.faults", *flags, program=sys.executable, cwd=ROOT)
    try:
        bench.finish()
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(bench.pid, signal.SIGKILL)
