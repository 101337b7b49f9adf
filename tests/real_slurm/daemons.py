"""A real Slurm with accounting and stand-in GPUs, which lives in one folder and listens only on 127.0.0.1."""

import os
import re
import socket
import stat
import subprocess
import time
from contextlib import ExitStack, contextmanager

PROGRAMS = ("slurmctld", "slurmd", "slurmdbd", "sbatch", "munged", "mariadbd", "unshare")
NODES, GPUS_PER_NODE = ("gpu1", "gpu2", "gpu3", "gpu4"), 4
_PATIENCE_S = 180

_SLURM_CONF = """\
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmctldPort={controller_port}
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
StateSaveLocation={folder}/state
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdSpoolDir={folder}/spool-%n
SlurmdPidFile={folder}/slurmd-%n.pid
MailProg=/bin/true
MessageTimeout=100
ProctrackType=proctrack/pgid
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_Core
SlurmdParameters=config_overrides
SchedulerType=sched/backfill
SchedulerParameters=bf_interval=1,bf_window=10080,sched_interval=1,sched_min_interval=0,max_sched_time=50,bf_max_time=100
GresTypes=gpu
AccountingStorageType=accounting_storage/slurmdbd
AccountingStorageHost=127.0.0.1
AccountingStoragePort={accounting_port}
AccountingStoragePass={folder}/munge.socket
AccountingStorageTRES=gres/gpu,gres/gpu:a100
{nodes}
PartitionName=batch Nodes=ALL Default=YES MaxTime=2-00:00:00
PartitionName=short Nodes=ALL MaxTime=00:30:00
"""
_SLURMDBD_CONF = """\
AuthInfo=socket={folder}/munge.socket
CommunicationParameters=NoInAddrAny
DbdHost=localhost
DbdAddr=127.0.0.1
DbdPort={accounting_port}
SlurmUser=root
PidFile={folder}/slurmdbd.pid
MessageTimeout=100
StorageType=accounting_storage/mysql
StorageHost=127.0.0.1
StoragePort={database_port}
StorageUser=root
"""


class RealSlurm:
    def __init__(self, folder):
        self.folder = folder
        self.env = {"PATH": os.environ["PATH"], "SLURM_CONF": str(folder / "slurm.conf"), "TZ": "UTC"}

    def run(self, *command, check=True):
        done = subprocess.run(
            [*map(str, command)], env=self.env, cwd=self.folder, capture_output=True, text=True, timeout=300
        )
        assert not (check and done.returncode), f"{command}: {done.stderr}"
        return done.stdout

    def submit(self, *options, script="sleep 3600"):
        return self.run("sbatch", "--parsable", "--output=/dev/null", *options, f"--wrap={script}").strip()

    def states(self):
        """Of the jobs that have not ended."""
        return dict(line.split() for line in self.run("squeue", "--noheader", "--format=%i %T").splitlines())

    def backfill_cycles(self):
        return int(re.search(r"Total cycles:\s*(\d+)", self.run("sdiag").split("Backfilling stats")[1])[1])

    def wait_for(self, is_so, what):
        deadline = time.monotonic() + _PATIENCE_S
        while not is_so():
            if time.monotonic() > deadline:
                logs = [f"{log.name}:\n{log.read_text()[-1500:]}" for log in self.folder.glob("*.log")]
                raise TimeoutError("\n".join([f"Waited in vain for {what}.", *logs]))
            time.sleep(0.1)

    @contextmanager
    def daemon(self, name, *command):
        # Slurm listens on the address of the host's name, so each daemon is told that this is localhost.
        on_localhost = ["unshare", "--uts", "sh", "-c", 'hostname localhost && exec "$@"', "sh"]
        with (self.folder / f"{name}.log").open("w") as log:
            process = subprocess.Popen(
                [*on_localhost, *command], env=self.env, cwd=self.folder, stdout=log, stderr=log
            )
        try:
            yield
        finally:
            process.terminate()
            try:
                process.wait(20)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()

    def cancel_all(self):
        self.run("scancel", "--user=root")
        self.wait_for(lambda: not self.states(), "the jobs to end")


@contextmanager
def running_slurm(folder):
    slurm = RealSlurm(folder)
    database_port, accounting_port, controller_port, *node_ports = _free_ports(3 + len(NODES))
    _configure(
        folder,
        node_ports,
        database_port=database_port,
        accounting_port=accounting_port,
        controller_port=controller_port,
    )
    # Nothing in this database need outlive a crash, and syncing it takes most of the start.
    database = [
        "--no-defaults",
        f"--datadir={folder}/db",
        "--user=root",
        "--innodb-flush-log-at-trx-commit=0",
    ]
    slurm.run("mariadb-install-db", *database, "--auth-root-authentication-method=normal", "--skip-test-db")
    listening = ["--bind-address=127.0.0.1", f"--port={database_port}", f"--socket={folder}/db.socket"]
    munge = [f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "seed")]
    with ExitStack() as started:

        def start(name, *command):
            started.enter_context(slurm.daemon(name, *command))

        start("munged", "munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *munge)
        start("mariadbd", "mariadbd", *database, *listening)
        slurm.wait_for(lambda: (folder / "munge.socket").exists() and _listens(database_port), "MariaDB")
        start("slurmdbd", "slurmdbd", "-D")
        slurm.wait_for(lambda: _listens(accounting_port), "slurmdbd")
        start("slurmctld", "slurmctld", "-D")
        slurm.wait_for(lambda: _listens(controller_port), "slurmctld")
        for node in NODES:
            start(node, "slurmd", "-D", "-N", node)
        slurm.wait_for(lambda: set(slurm.run("sinfo", "-h", "-o", "%T").split()) == {"idle"}, "the nodes")
        started.callback(slurm.cancel_all)
        yield slurm


def _configure(folder, node_ports, **ports):
    nodes = "\n".join(
        f"NodeName={name} NodeHostname=localhost NodeAddr=127.0.0.1 Port={port} CPUs=8 RealMemory=1000 "
        f"Gres=gpu:a100:{GPUS_PER_NODE}"
        for name, port in zip(NODES, node_ports, strict=True)
    )
    (folder / "state").mkdir()
    (folder / "slurm.conf").write_text(_SLURM_CONF.format(folder=folder, nodes=nodes, **ports))
    (folder / "slurmdbd.conf").write_text(_SLURMDBD_CONF.format(folder=folder, **ports))
    (folder / "gres.conf").write_text(f"Name=gpu Type=a100 File={folder}/card[0-{GPUS_PER_NODE - 1}]\n")
    (folder / "munge.key").write_bytes(os.urandom(128))
    for secret in ("slurmdbd.conf", "munge.key"):
        (folder / secret).chmod(0o600)
    for card in range(GPUS_PER_NODE):
        os.mknod(folder / f"card{card}", stat.S_IFCHR | 0o600, os.stat(os.devnull).st_rdev)  # noqa: PTH116


def _free_ports(count):
    with ExitStack() as held:
        servers = [held.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [server.getsockname()[1] for server in servers]


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
