"""`slurm.sh` under a real SLURM of one node: the job is signalled, saves, requeues and finishes.

    python benchmarks/slurm.py

It needs root, and SLURM and MUNGE installed, as by Debian's slurm-wlm. Their daemons run from a
temporary folder, on loopback. Two stand-in GPUs give the job two CPU processes. The signal is the
one that the time limit would send, and the result must equal an unbroken job's to the bit.
"""

import os
import shutil
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from running import ROOT, print_row

from common.core.storage import read_json

FLAGS = "--mixed_precision no -m recipes.vae --steps 600 --save-every 50 --eval-every 600"
CONFIG = """\
ClusterName=one
SlurmctldHost={host}(127.0.0.1)
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser=root
AuthInfo=socket={work}/munge/socket,cred_expire=10
StateSaveLocation={work}/state
SlurmdSpoolDir={work}/spool
SlurmctldPidFile={work}/ctld.pid
SlurmdPidFile={work}/d.pid
SlurmctldLogFile={work}/ctld.log
SlurmdLogFile={work}/d.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/affinity
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=2
MpiDefault=none
MailProg=/bin/true
GresTypes=gpu
SlurmdParameters=config_overrides
NodeName={host} NodeAddr=127.0.0.1 CPUs=2 Sockets=1 CoresPerSocket=2 ThreadsPerCore=1 Gres=gpu:2
PartitionName=all Nodes={host} Default=YES State=UP
"""


def output_of(*words: object) -> str:
    return subprocess.run(list(map(str, words)), capture_output=True, text=True).stdout.strip()


def until(what: str, condition: Callable[[], object], work: Path, seconds: float = 300) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            logs = (f"{log.name}:\n{log.read_text()[-2000:]}" for log in work.glob("*.log"))
            raise SystemExit("\n".join([f"Gave up waiting for {what}.", *logs]))
        time.sleep(0.3)


@contextmanager
def cluster(work: Path) -> Iterator[None]:
    munge = work / "munge"
    for folder in (munge, work / "state", work / "spool"):
        folder.mkdir()
    (munge / "key").write_bytes(os.urandom(128))
    (munge / "key").chmod(0o600)
    host = socket.gethostname().partition(".")[0]
    (work / "slurm.conf").write_text(CONFIG.format(host=host, work=work))
    (work / "gres.conf").write_text("Name=gpu File=/dev/null\nName=gpu File=/dev/zero\n")
    os.environ["SLURM_CONF"] = str(work / "slurm.conf")
    files = [f"--{name}-file={munge / name}" for name in ("key", "pid", "seed")]
    with ExitStack() as stack:

        def start(*words: str) -> None:
            quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
            daemon = stack.enter_context(subprocess.Popen(words, **quiet))  # type: ignore[call-overload]
            stack.callback(daemon.terminate)

        start("munged", "--foreground", "--force", f"--socket={munge / 'socket'}", *files)
        until("MUNGE", (munge / "socket").exists, work, 20)
        start("slurmctld", "-D")
        start("slurmd", "-D")
        until("the node", lambda: output_of("sinfo", "-h", "-o", "%t") == "idle", work, 60)
        stack.callback(output_of, "scancel", "--user=root")
        yield


def submit(run: Path) -> str:
    sizes = "--nodes=1", "--gpus-per-node=2", "--cpus-per-task=2", f"--output={run}.log"
    script = "accelerate_configs/slurm.sh", run, *FLAGS.split()
    return output_of("sbatch", "--parsable", f"--chdir={run.parent}", *sizes, *script)


def main() -> None:
    os.environ.update(WANDB_MODE="disabled", OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo")
    with tempfile.TemporaryDirectory() as name, cluster(work := Path(name)):
        shutil.copytree(ROOT / "accelerate_configs", work / "accelerate_configs")
        os.chdir(work)
        requeued, unbroken = work / "requeued", work / "unbroken"
        job = submit(requeued)
        until("a checkpoint", lambda: list(requeued.glob("checkpoints/step-*")), work)
        output_of("scancel", "--batch", "--signal=USR1", job)
        until("the requeued job", lambda: not output_of("squeue", "-h"), work)
        submit(unbroken)
        until("the unbroken job", lambda: not output_of("squeue", "-h"), work)

        described = dict(
            w.partition("=")[::2] for w in output_of("scontrol", "show", "job", job).split()
        )
        launches = read_json(requeued / "run.json")["launches"]
        weights = {(run / "model/model.safetensors").read_bytes() for run in (requeued, unbroken)}
        found = (
            described["JobState"],
            described["Restarts"],
            [launch["hardware"]["processes"] for launch in launches],
            "and saved" in Path(f"{requeued}.log").read_text(),
            len(weights) == 1,
        )
        print_row("SLURM", "State", "Restarts", "Processes", "Saved at the signal", "Same bits")
        print_row(output_of("sinfo", "--version"), *found)
    raise SystemExit(found != ("COMPLETED", "1", [2, 2], True, True))


if __name__ == "__main__":
    main()
