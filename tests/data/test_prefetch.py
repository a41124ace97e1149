import subprocess
import sys
import threading
from itertools import count

import pytest

from dfm.data.prefetch import ahead


@pytest.mark.parametrize("workers", [0, 1, 3])
def test_results_and_errors_come_in_order(workers):
    assert list(ahead(str, range(20), workers)) == list(map(str, range(20)))
    results = ahead(lambda number: 6 // number, [3, 2, 0, 1], workers)
    assert [next(results), next(results)] == [2, 3]
    with pytest.raises(ZeroDivisionError):
        next(results)


def test_workers_run_at_once():
    everyone = threading.Barrier(3, timeout=60)
    assert sorted(ahead(lambda _: everyone.wait(), range(3), 3)) == [0, 1, 2]


def test_it_reads_a_bounded_way_ahead_and_closing_ends_its_threads():
    before, items = set(threading.enumerate()), count()
    results = ahead(str, items, 2)
    next(results)
    assert next(items) == 3
    threads = set(threading.enumerate()) - before
    results.close()
    for thread in threads:
        thread.join(60)
    assert len(threads) == 2 and not any(thread.is_alive() for thread in threads)


def test_a_stalled_job_does_not_keep_the_process_alive():
    program = """
import time
from dfm.data import prefetch
prefetch._GRACE_S = 0.01
results = prefetch.ahead(time.sleep, [0, 1e6, 1e6], 2)
next(results)
"""
    assert subprocess.run([sys.executable, "-c", program], timeout=120).returncode == 0
