//! Answers real processes' NETLINK_RDMA sockets through seccomp user notification.

mod trap;
