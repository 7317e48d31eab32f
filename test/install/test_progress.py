"""What a long compilation writes, with a terminal or a file for each rank's stderr."""

import contextlib
import os
import pty
import re
import subprocess
from pathlib import Path

# A step lasts until the test has seen it. If that never happens, the test fails after a minute.
STALL = "for _ in $(seq 600); do [ -e {} ] || sleep 0.1; done"

# It compiles twice, for longer than the line takes to appear: first with the stderr that it was
# given, and then with a file.
SCRIPT = f"""
import functools, os, time, torch, torch.distributed as dist
import dtensor_mlir as dtm

# Compiled code may have an effect only in a cached function, which is not recorded.
@functools.cache
def stall(model):
    time.sleep(3)
    os.system({STALL.format("tracing")!r})

class Slow(torch.nn.Linear):
    def forward(self, x):
        stall(self)
        return super().forward(x)

dist.init_process_group("gloo", "file://" + os.path.abspath("store"),
                        rank=int(os.environ["RANK"]), world_size=2)
mesh = dist.device_mesh.init_device_mesh("cpu", (2,))
terminal = os.dup(2)
for stderr in (terminal, os.open(f"log{{dist.get_rank()}}", os.O_WRONLY | os.O_CREAT)):
    os.dup2(stderr, 2)
    with torch.no_grad():
        dtm.parallelize_module(Slow(4, 4), mesh, dtm.ColwiseParallel())(torch.ones(1, 4))
dist.destroy_process_group()
"""


def read_all(terminal):
    data = b""
    with open(terminal, "rb", buffering=0) as file, contextlib.suppress(OSError):
        while chunk := file.read(4096):
            data += chunk
            for stage in re.findall(rb"Slow: (tracing|compiling)", data):
                Path(stage.decode()).touch()
    return data.decode()


def test_rank_0s_terminal_shows_each_stage_and_a_log_nothing(installed):
    linker = Path("slow-linker").absolute()
    real = installed.packages / "dtensor_mlir_tools/bin/ld.lld"
    linker.write_text(f'#!/bin/sh\n{STALL.format("compiling")}\nexec "{real}" "$@"\n')
    linker.chmod(0o755)
    settings = os.environ | {"DTENSOR_LINKER": str(linker), "TERM": "xterm"}
    settings["GLOO_SOCKET_IFNAME"] = "lo"  # Gloo warns if the host's name does not resolve.
    ranks, terminals = [], []
    for rank in range(2):
        ours, theirs = pty.openpty()
        command = installed.python, "-c", SCRIPT
        ranks.append(subprocess.Popen(command, stderr=theirs, env=settings | {"RANK": str(rank)}))
        terminals.append(ours)
        os.close(theirs)
    first, second = map(read_all, terminals)
    assert [rank.wait() for rank in ranks] == [0, 0], first + second

    stages = re.findall(r"dtensor-mlir \[\d+ s\] ([^\r]*)", first)
    assert stages.index("Slow: tracing") < stages.index("Slow: compiling the forward")
    assert first.endswith("\r\x1b[K") and "\n" not in first
    assert second == Path("log0").read_text() == Path("log1").read_text() == ""
