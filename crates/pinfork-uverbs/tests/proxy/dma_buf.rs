//! Regions in a dma-buf, whose descriptor the embedder supplies.

use pinfork_provider::Errno;
use pinfork_uverbs::{Limit, Proxy};

use crate::mock::client::{handle, number};
use crate::mock::guest::DMA_BUF_DESCRIPTOR;
use crate::mock::names::{MethodId, reg_dmabuf_mr, reg_mr};
use crate::mock::{EFA, MLX5, RXE};
use crate::{BUFFER, Sandbox};

const METHODS: [MethodId; 2] = [reg_dmabuf_mr::METHOD, reg_mr::METHOD];

#[test]
fn dma_buf_is_registered_without_a_pin_and_counts_against_its_own_limit() {
    for method in METHODS {
        let sandbox = Sandbox::new(Proxy::new().with_limit(Limit::DmaBufBytes, 2 * 4096));
        let mut client = sandbox.open(EFA);
        let mr = client
            .register_dma_buf(method, DMA_BUF_DESCRIPTOR, 4097)
            .unwrap();
        assert_eq!((sandbox.held(), sandbox.used()), ((1, 0), [1, 1, 0]));
        assert_eq!(
            client.register_dma_buf(method, DMA_BUF_DESCRIPTOR, 1),
            Err(Errno::ENOMEM)
        );
        client.deregister(mr).unwrap();
        assert_eq!(sandbox.proxy.used(Limit::DmaBufBytes), 0);
    }
}

/// NCCL registers descriptor -1, and takes any errno but `EOPNOTSUPP` and `EPROTONOSUPPORT` for a yes.
#[test]
fn descriptor_that_is_no_dma_buf_of_the_guests_gets_the_drivers_errno_for_a_closed_one() {
    for (driver, errno) in [
        (MLX5, Errno::EBADF),
        (EFA, Errno::EBADF),
        (RXE, Errno::EOPNOTSUPP),
    ] {
        let sandbox = Sandbox::new(Proxy::new());
        let mut client = sandbox.open(driver);
        for method in METHODS {
            for descriptor in -1..200 {
                assert_eq!(client.register_dma_buf(method, descriptor, 0), Err(errno));
            }
        }
    }
}

#[test]
fn reg_mr_takes_an_address_or_a_descriptor_but_not_both() {
    let sandbox = Sandbox::new(Proxy::new());
    let mut client = sandbox.open(EFA);
    let neither = [
        handle(reg_mr::HANDLE, 0),
        number(reg_mr::LENGTH, 1_u64),
        number(reg_mr::IOVA, BUFFER),
        number(reg_mr::ACCESS_FLAGS, 0_u32),
        number(reg_mr::FD_OFFSET, 0_u64),
    ];
    let both = [
        number(reg_mr::ADDR, BUFFER),
        handle(reg_mr::FD, DMA_BUF_DESCRIPTOR),
    ];
    for attributes in [neither.to_vec(), [&neither[..], &both].concat()] {
        assert_eq!(
            client.method(reg_mr::METHOD, &attributes).err(),
            Some(Errno::EINVAL)
        );
    }
    assert_eq!(sandbox.requests(), 0);
}
