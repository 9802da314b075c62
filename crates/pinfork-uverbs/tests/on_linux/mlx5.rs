//! Each pin that the proxy takes for mlx5, beside the driver's own.

use std::fs;

use pinfork_provider::Errno;
use pinfork_testkit_uverbs::client::{By, Client, region};
use pinfork_testkit_uverbs::names::{MLX5_DCI, MLX5_DCT, access, cmd, qp_type};
use pinfork_testkit_uverbs::queues::{WAYS, Way};
use pinfork_testkit_uverbs::structures::*;
use pinfork_uverbs::{Limit, Proxy};
use zerocopy::IntoBytes;

use crate::open;
use crate::trace::{self, TracedMemory};

/// Room for the largest queue here.
const BUFFER: u64 = 1 << 20;
const MULTICAST_LID: u16 = 0xc001;

/// A context with a domain and a completion queue.
struct Guest<'a> {
    client: Client<'a, TracedMemory>,
    pd: u32,
    cq: u32,
    /// The next doorbell record. They lie so that some share a page and some do not.
    doorbell: u64,
    /// How many buffers the driver should have pinned.
    buffers: usize,
}

impl<'a> Guest<'a> {
    fn new(proxy: &Proxy, memory: &'a TracedMemory, by: By) -> Self {
        let mut client = open(proxy, "mlx5_0", memory, by);
        let context = Mlx5Context {
            bfregs: [16, 4],
            cqe_version: 1,
            ..zeros()
        };
        client
            .queue_by_command(cmd::GET_CONTEXT, &[0; 8], context.as_bytes())
            .unwrap();
        let pd = client
            .queue_by_command(cmd::ALLOC_PD, &[0; 8], &[])
            .unwrap();
        let doorbell = memory.allocate(BUFFER);
        let mut guest = Self {
            client,
            pd,
            cq: 0,
            doorbell,
            buffers: 0,
        };
        guest.cq = guest.cq(Way::Method, 100, 64);
        guest
    }

    fn buffer(&mut self) -> u64 {
        self.buffers += 1;
        self.client.memory.allocate(BUFFER)
    }

    fn doorbell(&mut self) -> u64 {
        self.doorbell += 1000;
        self.doorbell
    }

    fn cq(&mut self, way: Way, cqe: u32, cqe_size: u32) -> u32 {
        let private = Mlx5Cq {
            buffer: self.buffer(),
            doorbell: self.doorbell(),
            cqe_size,
            ..zeros()
        };
        self.client.create_cq(way, cqe, private.as_bytes()).unwrap()
    }

    fn resize(&mut self, cq: u32, cqe: u32, cqe_size: u16) -> Result<(), Errno> {
        let private = Mlx5Resize {
            buffer: self.client.memory.allocate(BUFFER),
            cqe_size,
            ..zeros()
        };
        self.client.resize_cq(cq, cqe, private.as_bytes())
    }

    fn srq(&mut self, way: Way, max_wr: u32, max_sge: u32) -> u32 {
        let private = Mlx5Srq {
            buffer: self.buffer(),
            doorbell: self.doorbell(),
            ..zeros()
        };
        self.client
            .create_srq(way, max_wr, max_sge, private.as_bytes())
            .unwrap()
    }

    /// `shape` has the counts, the shift and the flags.
    fn qp(&mut self, way: Way, kind: u8, srq: Option<u32>, shape: Mlx5Qp) -> u32 {
        let qp = ExCreateQp {
            handles: [self.pd, self.cq, self.cq, srq.unwrap_or(0)],
            capacity: Capacity {
                recv_wr: shape.rq_count,
                ..zeros()
            },
            kind,
            is_srq: srq.is_some().into(),
            ..zeros()
        };
        let has_queues = shape.sq_count + shape.rq_count > 0;
        let buffer = if has_queues { self.buffer() } else { 0 };
        let private = Mlx5Qp {
            buffer,
            doorbell: self.doorbell(),
            ..shape
        };
        self.client.create_qp(way, qp, private.as_bytes()).unwrap()
    }

    fn make_each_kind_of_queue(&mut self, way: Way) {
        for (cqe, cqe_size) in [(1, 64), (63, 128), (64, 64), (1000, 128)] {
            let cq = self.cq(way, cqe, cqe_size);
            self.client.destroy_queue(cmd::DESTROY_CQ, cq).unwrap();
        }
        for (max_wr, max_sge) in [(1, 0), (127, 1), (128, 2), (100, 3), (300, 4), (20, 31)] {
            let srq = self.srq(way, max_wr, max_sge);
            self.client.destroy_queue(cmd::DESTROY_SRQ, srq).unwrap();
        }
        let srq = Some(self.srq(way, 10, 1));
        for (kind, srq, sq_count, rq_count, rq_shift, flags) in [
            (qp_type::RC, None, 1, 4, 4, 0),
            (qp_type::RC, srq, 256, 0, 0, 0),
            (qp_type::RC, srq, 0, 0, 0, 0),
            (qp_type::UC, None, 64, 128, 9, 0),
            (qp_type::UD, None, 0, 512, 5, 0),
            (qp_type::DRIVER, None, 128, 0, 0, MLX5_DCI),
            (qp_type::DRIVER, srq, 0, 0, 0, MLX5_DCT),
        ] {
            let shape = Mlx5Qp {
                sq_count,
                rq_count,
                rq_shift,
                flags,
                ..zeros()
            };
            let qp = self.qp(way, kind, srq, shape);
            self.client.destroy_queue(cmd::DESTROY_QP, qp).unwrap();
        }
    }

    fn resize_a_queue(&mut self) {
        let cq = self.cq(Way::Method, 100, 64);
        // The second and the last keep the number of entries, and so the buffer.
        for (cqe, cqe_size) in [(128, 64), (255, 64), (1000, 128), (7, 64), (4, 128)] {
            self.resize(cq, cqe, cqe_size).unwrap();
        }
        self.buffers += 3;
        assert_eq!(self.resize(cq, 0, 64), Err(Errno::EINVAL));
    }

    /// Leaves a queue of each kind that the driver has refused to destroy.
    fn be_refused_each_destroy(&mut self) {
        let srq = self.srq(Way::Method, 10, 1);
        let shape = Mlx5Qp {
            sq_count: 8,
            ..zeros()
        };
        let qp = self.qp(Way::Method, qp_type::UD, Some(srq), shape);
        self.client
            .multicast(cmd::ATTACH_MCAST, qp, MULTICAST_LID)
            .unwrap();
        for (destroy, queue) in [
            (cmd::DESTROY_QP, qp),
            (cmd::DESTROY_SRQ, srq),
            (cmd::DESTROY_CQ, self.cq),
        ] {
            assert_eq!(self.client.destroy_queue(destroy, queue), Err(Errno::EBUSY));
        }
    }

    fn register(&mut self, has_reg_mr: bool) {
        let asked = region(self.buffer() + 123, 10_000, access::LOCAL_WRITE);
        self.client.create(cmd::REG_MR, asked.as_bytes()).unwrap();
        let by_method = self.client.register_by_method(RegMr {
            length: 20_000,
            ..asked
        });
        assert_eq!(
            by_method.err(),
            (!has_reg_mr).then_some(Errno::EPROTONOSUPPORT)
        );
    }
}

fn assert_nothing_is_held(proxy: &Proxy) {
    let held = [Limit::Files, Limit::Objects, Limit::PinnedBytes].map(|limit| proxy.used(limit));
    assert_eq!(held, [0; 3]);
}

pub(crate) fn each_pin_is_the_kernels_and_outlasts_it(has_reg_mr: bool) {
    for by in [By::Ioctl, By::Write] {
        trace::start();
        let (proxy, memory) = (Proxy::new(), TracedMemory::new());
        let mut guest = Guest::new(&proxy, &memory, by);
        for way in WAYS {
            guest.make_each_kind_of_queue(way);
        }
        guest.resize_a_queue();
        guest.be_refused_each_destroy();
        guest.register(has_reg_mr);
        let buffers = guest.buffers;
        drop(guest);

        assert_nothing_is_held(&proxy);
        let pins = trace::check();
        // The others are pages of doorbells.
        assert!(pins > buffers, "{pins} pins for {buffers} buffers");
        println!("by {by:?}, the kernel took {pins} pins, and each was the proxy's");
    }
}

pub(crate) fn unbinding_the_card_leaks_nothing() {
    trace::start();
    let (proxy, memory) = (Proxy::new(), TracedMemory::new());
    let mut guest = Guest::new(&proxy, &memory, By::Ioctl);
    guest.be_refused_each_destroy();
    let start = guest.buffer();
    guest.client.register(start, 4096, 0).unwrap();

    fs::write("/sys/bus/pci/drivers/mlx5_core/unbind", "0000:00:10.0").unwrap();
    assert_eq!(guest.client.register(start, 4096, 0), Err(Errno::EIO));
    assert_eq!(guest.resize(guest.cq, 1000, 64), Err(Errno::EIO));
    drop(guest);
    assert_nothing_is_held(&proxy);
    assert!(trace::check() > 0);
}
