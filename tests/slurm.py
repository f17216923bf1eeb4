"""A real Slurm, in namespaces of its own: a node with CPUs, and two with made-up GPUs."""

import os
import re
import subprocess
import time
from pathlib import Path

from tests.harness import TIMEOUT
from tests.kubernetes.network import Relay

PROGRAMS = ["ip", "mungekey", "munged", "nsenter", "sbatch", "slurmctld", "slurmd", "unshare"]

# KillOnBadExit and WaitTime are those of a site that ends a step when one task does. The node
# claims more processors than it may have, so that jobs can run side by side.
CONFIGURATION = """
ClusterName=test
SlurmctldHost=node
SlurmUser=root
StateSaveLocation=/run/state
SlurmdSpoolDir=/run/spool/%n
SlurmctldPidFile=/run/slurmctld.pid
SlurmdPidFile=/run/slurmd-%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
MessageTimeout=60
MinJobAge=3600
KillOnBadExit=1
WaitTime=1
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
GresTypes=gpu
NodeName=node CPUs=8
NodeName=gpu[1-2] NodeHostname=node Port=[7001-7002] Sockets=2 CoresPerSocket=4 Gres=gpu:4
PartitionName=normal Nodes=node Default=YES
PartitionName=graceful Nodes=node GraceTime=3600
PartitionName=urgent Nodes=node PriorityTier=2
PartitionName=gpu Nodes=gpu[1-2]
"""

# Slurm hands out any device files as GPUs.
GPUS = """
NodeName=gpu[1-2] Name=gpu File=/run/nvidia[0-1] Cores=0-3
NodeName=gpu[1-2] Name=gpu File=/run/nvidia[2-3] Cores=4-7
"""

# The first process of the namespaces. When its input closes, it ends, and all others with it.
INIT = """
set -e
hostname node
ip link set lo up
ip address add 10.78.0.1/32 dev lo
mount --bind hosts /etc/hosts
mount -t tmpfs -o mode=755 tmpfs /run
mount -t tmpfs tmpfs /sys/fs/cgroup
mkdir -p /run/munge /run/state /run/spool/{node,gpu1,gpu2}
for number in 0 1 2 3; do mknod /run/nvidia$number c 195 $number; done
mungekey --create --keyfile /run/munge/key
munged --key-file /run/munge/key --seed-file /run/munge/seed --log-file /run/munge/log
slurmctld -D >&2 &
for name in node gpu1 gpu2; do slurmd -D -N $name >&2 & done
echo started
read -r
"""


class Slurm:
    def __init__(self, folder):
        self._folder = folder
        (folder / "slurm.conf").write_text(CONFIGURATION)
        (folder / "gres.conf").write_text(GPUS)
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\nCgroupAutomount=no\n")
        (folder / "hosts").write_text("127.0.0.1 localhost\n10.78.0.1 node\n")
        foreign = ("ACCRUAL_", "SBATCH_", "SLURM_", "SQUEUE_", "SRUN_")
        self._environment = {k: v for k, v in os.environ.items() if not k.startswith(foreign)}
        self._environment["SLURM_CONF"] = str(folder / "slurm.conf")
        namespaces = ["--net", "--uts", "--pid", "--mount-proc", "--kill-child"]
        with (folder / "log").open("w") as log:
            self._unshare = subprocess.Popen(
                ["unshare", *namespaces, "bash", "-c", INIT],
                cwd=folder,
                env=self._environment,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                start_new_session=True,  # So that Slurm outlives Ctrl-C, and jobs can be cancelled.
            )

    def await_ready(self):
        assert self._unshare.stdout.readline() == b"started\n", self.log()
        pid = self._unshare.pid
        self._init = Path(f"/proc/{pid}/task/{pid}/children").read_text().strip()
        until(lambda: self.run("sinfo", "-ho%t", check=False).stdout == "idle\n", self.log)

    def close(self):
        self._unshare.communicate(timeout=TIMEOUT)

    def log(self):
        return (self._folder / "log").read_text()

    def expose(self, port):
        """Lets the nodes reach that port of the host's loopback, until the block ends."""
        with open(f"/proc/{self._init}/ns/net") as namespace:
            return Relay(namespace, "127.0.0.1", port)

    def run(self, *command, cwd="/", check=True, **variables):
        """Runs a command on the node."""
        enter = ["nsenter", "--target", self._init, "--net", "--uts", "--pid", "--mount"]
        result = subprocess.run(
            [*enter, "env", "--chdir", *map(str, [cwd, *command])],
            env=self._environment | {name: str(value) for name, value in variables.items()},
            capture_output=True,
            text=True,
            timeout=TIMEOUT,
        )
        assert result.returncode == 0 or not check, result.stderr
        return result

    def submit(self, *arguments, cwd, **variables):
        number = self.run("sbatch", "--parsable", *arguments, cwd=cwd, **variables).stdout.strip()
        return Job(self, number, cwd)

    def cancel_all(self):
        self.run("scancel", "--user=root")
        until(lambda: not self.run("squeue", "--noheader").stdout, self.log)


class Job:
    def __init__(self, slurm, number, folder):
        self._slurm, self.id, self._folder = slurm, number, folder

    def task(self, index):
        return Job(self._slurm, f"{self.id}_{index}", self._folder)

    def __getitem__(self, field):
        text = self._slurm.run("scontrol", "show", "job", self.id).stdout
        return re.search(rf"\b{field}=(\S*)", text)[1]

    def log(self):
        path = self._folder / f"slurm-{self.id}.out"
        return path.read_text() if path.exists() else ""

    def has_ended(self):
        return self["JobState"] not in ("PENDING", "RUNNING", "SIGNALING", "COMPLETING")

    def _until(self, condition):
        until(lambda: condition() or self.has_ended(), self.log)
        result = condition()
        assert result, self.log()
        return result

    def expect(self, pattern):
        return self._until(lambda: re.search(pattern, self.log()))

    def await_requeue(self):
        """Slurm then holds the job back for two minutes, or until `release`."""
        self._until(lambda: self["Restarts"] != "0" and self["JobState"] == "PENDING")

    def update(self, *settings):
        self._slurm.run("scontrol", "update", f"JobId={self.id}", *settings)

    def release(self):
        # Slurm refuses a launch in the second in which it revoked the last one's credentials.
        self.update("StartTime=now+1")

    def finish(self, state="COMPLETED", code=0):
        """Waits for the end, and returns the whole log."""
        until(self.has_ended, self.log)
        assert (self["JobState"], self["ExitCode"]) == (state, f"{code}:0"), self.log()
        return self.log()


def until(condition, describe):
    """Slurm has no events to wait on."""
    deadline = time.monotonic() + TIMEOUT
    while not condition():
        assert time.monotonic() < deadline, describe()
        time.sleep(0.05)
