//! What the recordings cannot show: other hardware, the embedder's side, and the inventory file.

mod answers;
mod embedding;
mod events;
mod file;
mod fork;
mod properties;

use pinfork_testkit_netlink::CountingAllocator;
use pinfork_testkit_netlink::client::{
    KERNEL, PID, ask, cluster, drain, dump, encode, number, open, request, sender, start_dump,
    system,
};

#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator;
