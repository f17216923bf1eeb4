"""Accrual beside its peers, in interleaved runs. docs/performance.md gives each part's method."""

import subprocess

import transformers

from bench.common import ROOT, run_parts
from bench.data import jpeg, loading
from bench.exchange import clients, costs, exchange, servers
from bench.finetune import MODEL, finetune, host_push
from bench.large import large
from bench.network import isolate, isolated
from bench.overlap import overlap
from bench.slow_link import codecs, slow_link
from bench.throughput import resnet, throughput
from bench.transformer import python_client

if __name__ == "__main__":
    if not isolated():
        subprocess.run(["scripts/bazel", "build", "//bench:light_clients"], cwd=ROOT, check=True)
        transformers.AutoModel.from_pretrained(MODEL)  # While there is a network.
    isolate()
    run_parts(
        __doc__,
        [
            throughput,
            resnet,
            python_client,
            finetune,
            host_push,
            jpeg,
            loading,
            exchange,
            overlap,
            slow_link,
            codecs,
            servers,
            clients,
            costs,
            large,
        ],
    )
