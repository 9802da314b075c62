//! Answers real processes' NETLINK_RDMA sockets through seccomp user notification.

pub mod oci;
mod trap;
