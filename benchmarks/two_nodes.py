"""Train on AN4 in two network namespaces, kill one mid-run, and let the other finish.

It needs Linux and root. The unbroken run has one worker and the same batches.
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

from common import corpus, evaluate, print_hardware, sonant, with_interval

from sonant import Run

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--updates", type=int, default=1000)
options = parser.parse_args()

NODES, ADDRESSES = [f"sonant{os.getpid()}{suffix}" for suffix in "ab"], ["10.77.0.1", "10.77.0.2"]
TRAIN = ["train", corpus("an4"), "--updates", options.updates, "--set=batch.seconds=31"]
TRAIN += ["--set=validation.every=20%", "--threads", 1]


def ip(*arguments):
    subprocess.run(["ip", *arguments], check=True)


def connect(stack):
    """Create the two namespaces and a link between them. `stack` removes them afterwards."""
    for node in NODES:
        ip("netns", "add", node)
        stack.callback(ip, "netns", "delete", node)
        stack.callback(kill, node)
    ip(*f"link add wire netns {NODES[0]} type veth peer name wire netns {NODES[1]}".split())
    for node, address in zip(NODES, ADDRESSES, strict=True):
        ip("-n", node, "address", "add", f"{address}/24", "dev", "wire")
        for link in ("wire", "lo"):
            ip("-n", node, "link", "set", link, "up")


def kill(node):
    """Kill every process in one of this script's namespaces."""
    for process in subprocess.check_output(["ip", "netns", "pids", node]).split():
        with suppress(ProcessLookupError):
            os.kill(int(process), signal.SIGKILL)


def launch(number, out):
    """Start torchrun in one of the namespaces."""
    command = ["ip", "netns", "exec", NODES[number], sys.executable, "-m", "torch.distributed.run"]
    command += ["--nnodes=1:2", "--max-restarts=3", "--rdzv-backend=c10d", "--rdzv-id=an4"]
    command += [f"--rdzv-endpoint={ADDRESSES[0]}:29400", f"--local-addr={ADDRESSES[number]}"]
    command += [f"--rdzv-conf=is_host={int(not number)},last_call_timeout=10", "-m", "sonant"]
    env = os.environ | {"GLOO_SOCKET_IFNAME": "wire"}
    return subprocess.Popen([*map(str, [*command, *TRAIN, "--out", out])], env=env)


print_hardware()
with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
    connect(stack)
    run, whole = Run(Path(folder, "broken")), Path(folder, "whole")
    first, _ = (launch(number, run.path) for number in range(2))
    while (update := max([0, *(line["update"] for line in run.metrics())])) < options.updates * 0.7:
        assert first.poll() is None, "the first machine has stopped"
        time.sleep(0.5)
    kill(NODES[1])
    assert first.wait() == 0
    sonant(*TRAIN, "--out", whole, "--quiet")
    print(f"killed after update {update}")
    for name, path in (("broken", run.path), ("unbroken", whole)):
        rates = (
            with_interval(evaluate(path, corpus("an4"), *flags)) for flags in (["--greedy"], [])
        )
        print(name, "greedy {}; as tuned {}".format(*rates))
