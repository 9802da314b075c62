//! Encodes and decodes Linux's NETLINK_RDMA (nldev) messages and attributes.
