//! Runs programs and containers with NETLINK_RDMA answered, and says copy-on-fork only on evidence.

fn main() {}
