"""Opens an EFA domain and starts workers, as a data loader does."""

import ctypes
import multiprocessing
import sys

job = ctypes.CDLL(sys.argv[1], ctypes.RTLD_GLOBAL)
job.open_domain()
with multiprocessing.get_context("fork").Pool(2) as pool:
    assert pool.map(abs, [-1, -2]) == [1, 2]
print("fork survived")
job.close_domain()
