"""Forks a checkpoint writer while RDMA writes go on. usage: checkpoint.py DEVICE bare|process|megatron

bare      os.fork and a pipe; no thread, no file
process   multiprocessing.Process; the child writes, syncs and renames a file
megatron  the same, with a progress thread and a multiprocessing.Queue

With IGNORE_THE_ANSWER set, it forks even if the kernel says that this is not safe.
"""

import os
import sys
import zlib
from typing import Any

import pyverbs.enums as e
from pyverbs.addr import AHAttr, GlobalRoute
from pyverbs.cq import CQ
from pyverbs.device import Context
from pyverbs.fork import is_fork_initialized
from pyverbs.mr import MR
from pyverbs.pd import PD
from pyverbs.qp import QP, QPAttr, QPCap, QPInitAttr
from pyverbs.wr import SGE, SendWR

SIZE = 64 << 10
device, style = sys.argv[1:]
if not os.environ.get("IGNORE_THE_ANSWER"):
    assert is_fork_initialized() == e.IBV_FORK_UNNEEDED, "the kernel does not say COPY_ON_FORK=1"
context = Context(name=device)
pd, cq = PD(context), CQ(context, 16)
access = e.IBV_ACCESS_LOCAL_WRITE | e.IBV_ACCESS_REMOTE_WRITE
weights, replica = MR(pd, SIZE, access), MR(pd, SIZE, access)
init = QPInitAttr(qp_type=e.IBV_QPT_RC, scq=cq, rcq=cq, cap=QPCap(max_send_wr=4, max_recv_wr=4))
ends = QP(pd, init), QP(pd, init)
for here, there in ends, ends[::-1]:
    attr = QPAttr()
    attr.dest_qp_num, attr.path_mtu, attr.qp_access_flags = there.qp_num, e.IBV_MTU_1024, access
    attr.timeout, attr.retry_cnt, attr.rnr_retry, attr.max_rd_atomic, attr.max_dest_rd_atomic = 20, 7, 7, 1, 1
    route = GlobalRoute(dgid=context.query_gid(1, 1), sgid_index=1)
    attr.ah_attr = AHAttr(gr=route, is_global=1, port_num=1)
    here.to_rts(attr)


def copy_weights() -> None:
    request = SendWR(opcode=e.IBV_WR_RDMA_WRITE, num_sge=1, sg=[SGE(weights.buf, SIZE, weights.lkey)])
    request.set_wr_rdma(replica.rkey, replica.buf)
    ends[0].post_send(request)
    while not (done := cq.poll())[0]:
        os.sched_yield()
    assert done[1][0].status == e.IBV_WC_SUCCESS


def step(number: int) -> bytes:
    """Changes the weights, and has the device copy them to the replica."""
    data = bytes([65 + number % 26]) * SIZE
    weights.write(data, SIZE)
    copy_weights()
    assert replica.read(SIZE, 0) == data, f"step {number}: the replica is STALE"
    return data


def wait_for_the_parent() -> None:
    """Returns once the parent has moved on, or has failed."""
    os.close(release)
    os.read(go, 1)


def write_checkpoint(path: str, results: Any) -> None:
    wait_for_the_parent()
    with open(path + ".part", "wb") as file:
        file.write(weights.read(SIZE, 0))
        file.flush()
        os.fsync(file.fileno())
    os.rename(path + ".part", path)
    if results:
        results.put("written")


wanted = step(0)
go, release = os.pipe()
if style == "bare":
    if not (child := os.fork()):
        wait_for_the_parent()
        os._exit(zlib.crc32(weights.read(SIZE, 0)) != zlib.crc32(wanted))
    for number in range(1, 6):
        step(number)
    os.write(release, b"!")
    assert os.waitpid(child, 0)[1] == 0, "the checkpoint is STALE"
else:
    import multiprocessing
    import tempfile
    import threading
    from concurrent.futures import ThreadPoolExecutor

    forks = multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as folder:
        results = forks.Queue() if style == "megatron" else None
        writer = forks.Process(target=write_checkpoint, args=(folder + "/step0", results), daemon=True)
        if results:
            forked = threading.Event()

            def progress() -> None:
                # The device is busy with the replica, from another thread, during the fork.
                while not forked.is_set():
                    copy_weights()
                for number in range(1, 6):
                    step(number)

            with ThreadPoolExecutor(1) as pool:
                running = pool.submit(progress)
                writer.start()
                forked.set()
                running.result()
        else:
            writer.start()
            for number in range(1, 6):
                step(number)
        os.write(release, b"!")
        assert not results or results.get(timeout=60) == "written"
        writer.join()
        assert writer.exitcode == 0
        with open(folder + "/step0", "rb") as file:
            assert file.read() == wanted, "the checkpoint is STALE"
print("5 steps after the fork are correct, and so is the checkpoint")
