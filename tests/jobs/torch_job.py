"""Two ranks of PyTorch with forked DataLoader workers. usage: torch_job.py gloo|ibv

gloo  all_reduce over TCP: conda-forge's Gloo has no ibverbs transport
ibv   torch.distributed.rpc over TensorPipe's ibverbs transport
The ranks are forked after the import, which is most of the time.
"""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed import rpc
from torch.utils.data import DataLoader, TensorDataset


def packets() -> int:
    return int(Path("/sys/class/infiniband/rxe0/ports/1/hw_counters/sent_pkts").read_text())


print("imported", flush=True)
torch.set_num_threads(1)
address, link = os.environ.get("ADDRESS", "192.0.2.1"), os.environ.get("LINK", "dummy0")
os.environ.update(MASTER_ADDR=address, MASTER_PORT="7113", GLOO_SOCKET_IFNAME=link, TP_SOCKET_IFNAME=link)
before = packets() if sys.argv[1] == "ibv" else 0
other = os.fork()
rank = int(other == 0)
if sys.argv[1] == "gloo":
    dist.init_process_group("gloo", rank=rank, world_size=2)
else:
    options = rpc.TensorPipeRpcBackendOptions(
        num_worker_threads=2, rpc_timeout=120, _transports=["ibv", "uv"], _channels=["basic"]
    )
    rpc.init_rpc(f"rank{rank}", rank=rank, world_size=2, rpc_backend_options=options)
data = TensorDataset(torch.arange(4096.0).reshape(4, 1024))
for (batch,) in DataLoader(data, num_workers=2, multiprocessing_context="fork"):
    if sys.argv[1] == "gloo":
        doubled = batch.clone()
        dist.all_reduce(doubled)
    else:
        doubled = rpc.rpc_sync(f"rank{1 - rank}", torch.add, args=(batch, batch))
    assert torch.equal(doubled, 2 * batch)
if sys.argv[1] == "gloo":
    dist.destroy_process_group()
else:
    print(f"rxe0 has sent {packets() - before} packets", flush=True)
    assert packets() > before, "TensorPipe fell back to TCP"
    rpc.shutdown()
print(f"rank {rank}: correct", flush=True)
os._exit(os.waitstatus_to_exitcode(os.waitpid(other, 0)[1]) if other else 0)
