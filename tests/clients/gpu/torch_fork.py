#!/usr/bin/env python3
"""What a fork does to PyTorch's page-locked tensors, to hold against `pinfork doctor --gpu`.

It needs a GPU, and prints the doctor's three columns: the kind of memory, whether the parent and the
GPU still agree, and what the child gets. It shares no code with the doctor, and its child is an
ordinary forked worker that touches the tensor.
"""

import os

import torch

HALF = 1 << 20
BEFORE_FORK, FROM_PARENT, FROM_GPU = 0x11, 0x22, 0x33
OUTCOMES = ["snapshot", "shared", "none"]


def seen_by_child(tensor: torch.Tensor) -> str:
    values = set(tensor.numpy().tobytes())
    if values & {FROM_PARENT, FROM_GPU}:
        return "shared"
    return "snapshot" if values == {BEFORE_FORK} else "none"


def examine(kind: str, tensor: torch.Tensor) -> None:
    assert tensor.is_pinned()
    tensor.fill_(BEFORE_FORK)
    stores_done, announce = os.pipe()
    child = os.fork()
    if child == 0:
        os.read(stores_done, 1)
        os._exit(OUTCOMES.index(seen_by_child(tensor)))

    parents_half, gpus_half = tensor[:HALF], tensor[HALF:]
    parents_half.fill_(FROM_PARENT)
    gpus_half.copy_(torch.full((HALF,), FROM_GPU, dtype=torch.uint8, device="cuda"), non_blocking=True)
    loaded_by_gpu = parents_half.to("cuda", non_blocking=True)
    torch.cuda.synchronize()
    agree = bool((loaded_by_gpu == FROM_PARENT).all()) and bool((gpus_half == FROM_GPU).all())

    os.write(announce, b"!")
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    print(kind, agree, OUTCOMES[status] if status >= 0 else f"none (signal {-status})", flush=True)


def main() -> None:
    torch.cuda.init()
    examine("pin_memory", torch.empty(2 * HALF, dtype=torch.uint8).pin_memory())
    own = torch.empty(2 * HALF, dtype=torch.uint8)
    torch.cuda.check_error(torch.cuda.cudart().cudaHostRegister(own.data_ptr(), 2 * HALF, 0))
    examine("registered", own)


if __name__ == "__main__":
    main()
