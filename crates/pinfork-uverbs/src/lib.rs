//! A proxy of Linux's uverbs device for sandbox kernels, whose DMA survives fork.
