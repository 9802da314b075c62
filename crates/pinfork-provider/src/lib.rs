//! A NETLINK_RDMA socket for sandbox kernels to embed, which answers as Linux does.
