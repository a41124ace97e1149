"""Real gloo ranks on loopback. They are forked from a server that has paid for the slow imports once."""

import multiprocessing
import os
import socket
import sys
import tempfile
import time
import traceback
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["tests.support.preload"])


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _main(environment, cwd, log, result, function, arguments):
    os.environ.update(environment)
    os.chdir(cwd)
    with log.open("a") as stream:
        os.dup2(stream.fileno(), 1)
        os.dup2(stream.fileno(), 2)
    sys.stdout.reconfigure(line_buffering=True)
    try:
        torch.save(function(*arguments), result)
    except Exception:
        traceback.print_exc()
        sys.exit(1)


@dataclass
class Ranks:
    processes: list
    folder: Path

    def output(self, rank=0):
        return (self.folder / f"{rank}.log").read_text()

    def wait(self, timeout=850):
        """Every rank's exit code; None for one that is still running."""
        deadline = time.monotonic() + timeout
        for process in self.processes:
            process.join(max(0, deadline - time.monotonic()))
        return [process.exitcode for process in self.processes]

    def results(self):
        codes = self.wait()
        outputs = [f"--- rank {rank} ended with {code}\n{self.output(rank)}" for rank, code in enumerate(codes)]
        assert codes == [0] * len(codes), "\n".join(outputs)
        return [torch.load(self.folder / f"{rank}.pt", weights_only=False) for rank in range(len(codes))]


@contextmanager
def start_ranks(count, function, *arguments):
    """Call `function(*arguments)` in `count` processes with torchrun's environment. It must be importable."""
    (waiter := _context.Process()).start()  # for the server's imports, during which a free port could be taken
    waiter.join()
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count}
    with tempfile.TemporaryDirectory() as name:
        ranks = Ranks([], Path(name))
        try:
            for rank in range(count):
                own = {key: str(value) for key, value in (shared | {"RANK": rank, "LOCAL_RANK": rank}).items()}
                files = ranks.folder / f"{rank}.log", ranks.folder / f"{rank}.pt"
                process = _context.Process(
                    target=_main, args=(os.environ | own, Path.cwd(), *files, function, arguments)
                )
                process.start()
                ranks.processes.append(process)
            yield ranks
        finally:
            for process in ranks.processes:
                process.kill()
                process.join()


def run_ranks(count, function, *arguments):
    """Each rank's return value."""
    with start_ranks(count, function, *arguments) as ranks:
        return ranks.results()
