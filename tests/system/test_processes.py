"""Which processes belong together, and forks beside other threads."""

import os
import threading
import time

import pytest
from support import START_METHODS, isolated, python

from worker_cache._system import processes
from worker_cache._system.forks import ForkAware

FAMILY = """
    import multiprocessing, subprocess, sys
    from worker_cache._system import processes

    def report(queue, depth):
        queue.put(processes.launch_name())
        if depth:
            child = context.Process(target=report, args=(queue, depth - 1))
            child.start()
            child.join()

    context = multiprocessing.get_context(sys.argv[1])
    if __name__ == "__main__":
        queue = context.Queue()
        report(queue, 2)
        program = "from worker_cache._system import processes; print(processes.launch_name())"
        other = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout.strip()
        print(len({queue.get() for _ in range(3)}), other == processes.launch_name())
"""


@pytest.mark.parametrize("method", START_METHODS)
def test_children_belong_to_their_program_and_another_program_does_not(method, tmp_path):
    assert python(tmp_path, FAMILY, method).stdout.split() == ["1", "False"]


def test_a_fork_waits_for_a_thread_that_holds_one_lock_and_needs_another():
    def run():
        member, has_lock = ForkAware(), threading.Event()

        def first_call():
            with member.mutex:
                has_lock.set()
                time.sleep(0.3)
                ForkAware()

        threading.Thread(target=first_call).start()
        has_lock.wait()
        if not (pid := os.fork()):
            os._exit(0 if member.mutex.acquire(timeout=5) else 1)
        return os.waitpid(pid, 0)[1]

    assert isolated(run, timeout=30) == 0


@pytest.mark.parametrize(
    ("variables", "is_first"),
    [
        ({}, True),
        ({"SLURM_LOCALID": "1"}, False),
        ({"SLURM_LOCALID": "0", "LOCAL_RANK": "1"}, False),
        ({"SLURM_LOCALID": "3", "OMPI_COMM_WORLD_LOCAL_RANK": "0"}, True),
        ({"MPI_LOCALRANKID": "2"}, False),
    ],
)
def test_one_process_on_each_node_shows_the_bar(variables, is_first, monkeypatch):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert processes.is_first_on_its_node() == is_first
