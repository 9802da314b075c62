//! The host's RDMA devices, as an inventory that stays fresh.
