//! mlx5's queues, which are the guest's memory. The mock panics unless each has a pin of the length
//! that it derives. The sentry's tests hold the same sums to the real driver.

use pinfork_provider::Errno;
use zerocopy::IntoBytes;

use crate::mock::MLX5;
use crate::mock::card::Mood;
use crate::mock::client::{Command, command, handle, number};
use crate::mock::guest::{BASE, HOST_BASE, READ_ONLY};
use crate::mock::names::*;
use crate::mock::queues::{WAYS, Way, rc_pair};
use crate::mock::structures::*;
use crate::{BUFFER, Sandbox, both_ways_on};

const DOORBELL: u64 = BUFFER - 64;

fn cq() -> Mlx5Cq {
    Mlx5Cq {
        buffer: BUFFER,
        doorbell: DOORBELL,
        cqe_size: 64,
        ..zeros()
    }
}

fn qp() -> Mlx5Qp {
    Mlx5Qp {
        buffer: BUFFER,
        doorbell: DOORBELL,
        sq_count: 8,
        rq_count: 4,
        rq_shift: 5,
        ..zeros()
    }
}

fn srq() -> Mlx5Srq {
    Mlx5Srq {
        buffer: BUFFER,
        doorbell: DOORBELL,
        ..zeros()
    }
}

fn dc_pair() -> ExCreateQp {
    ExCreateQp {
        kind: qp_type::DRIVER,
        ..zeros()
    }
}

/// The guest's address and the length of what the driver has for the entries of `queue`.
fn buffer(sandbox: &Sandbox, queue: u32) -> (u64, u64) {
    let memory = sandbox.object(queue).memory.unwrap();
    (memory.address - HOST_BASE + BASE, memory.len)
}

#[test]
fn each_queue_pins_its_entries_and_its_doorbell_until_it_is_destroyed() {
    for way in WAYS {
        both_ways_on(MLX5, |sandbox, mut client| {
            let queues = [
                (
                    cmd::DESTROY_CQ,
                    client.create_cq(way, 64, cq().as_bytes()),
                    128 * 64,
                ),
                (
                    cmd::DESTROY_QP,
                    client.create_qp(way, rc_pair(), qp().as_bytes()),
                    4 * 32 + 8 * 64,
                ),
                (
                    cmd::DESTROY_SRQ,
                    client.create_srq(way, 7, 2, srq().as_bytes()),
                    8 * 64,
                ),
            ];
            assert_eq!(sandbox.held(), (3, 6));
            for (destroy, queue, len) in queues {
                assert_eq!(buffer(sandbox, queue.unwrap()), (BUFFER, len));
                client.destroy_queue(destroy, queue.unwrap()).unwrap();
            }
            assert_eq!((sandbox.held(), sandbox.used()), ((0, 0), [1, 0, 0]));
        });
    }
}

#[test]
fn resize_moves_the_pin_only_if_the_driver_moves_the_queue() {
    both_ways_on(MLX5, |sandbox, mut client| {
        let queue = client.create_cq(Way::Method, 20, cq().as_bytes()).unwrap();
        let other = Mlx5Resize {
            buffer: BUFFER + 4096,
            cqe_size: 64,
            ..zeros()
        };
        client.resize_cq(queue, 31, other.as_bytes()).unwrap();
        assert_eq!(buffer(sandbox, queue), (BUFFER, 32 * 64));

        sandbox.card.state().mood = Mood::Failing(Errno::EIO);
        assert_eq!(
            client.resize_cq(queue, 32, other.as_bytes()),
            Err(Errno::EIO)
        );
        sandbox.card.state().mood = Mood::Well;
        assert_eq!(sandbox.held(), (1, 2));

        client.resize_cq(queue, 32, other.as_bytes()).unwrap();
        assert_eq!(buffer(sandbox, queue), (BUFFER + 4096, 64 * 64));
        assert_eq!(sandbox.held(), (1, 2));
    });
}

#[test]
fn queue_that_the_driver_keeps_at_close_stays_pinned() {
    both_ways_on(MLX5, |sandbox, mut client| {
        client
            .create_qp(Way::Method, rc_pair(), qp().as_bytes())
            .unwrap();
        sandbox.card.state().mood = Mood::Failing(Errno::EIO);
        drop(client);
        assert_eq!(sandbox.held(), (1, 2));
    });
}

#[test]
fn dc_target_keeps_its_key_and_pins_nothing() {
    both_ways_on(MLX5, |sandbox, mut client| {
        let target = Mlx5Qp {
            flags: MLX5_DCT,
            sq_buffer_or_key: 0x1234,
            ..qp()
        };
        client
            .create_qp(Way::Method, dc_pair(), target.as_bytes())
            .unwrap();
        let seen: Mlx5Qp = parse(&sandbox.card.state().last.driver_in);
        assert_eq!((seen.sq_buffer_or_key, sandbox.held()), (0x1234, (1, 0)));

        let initiator = Mlx5Qp {
            flags: MLX5_DCI,
            ..qp()
        };
        client
            .create_qp(Way::Method, dc_pair(), initiator.as_bytes())
            .unwrap();
        assert_eq!(sandbox.held(), (2, 2));
    });
}

#[test]
fn queue_that_could_reach_past_its_pin_never_reaches_the_driver() {
    both_ways_on(MLX5, |sandbox, mut client| {
        let both_ends = MLX5_DCT | MLX5_DCI;
        for (pair, private, errno) in [
            (
                rc_pair(),
                Mlx5Qp {
                    sq_buffer_or_key: BUFFER,
                    ..qp()
                },
                Errno::EOPNOTSUPP,
            ),
            (
                rc_pair(),
                Mlx5Qp {
                    flags: MLX5_DCT,
                    ..qp()
                },
                Errno::EINVAL,
            ),
            (
                dc_pair(),
                Mlx5Qp {
                    flags: both_ends,
                    ..qp()
                },
                Errno::EINVAL,
            ),
            (dc_pair(), qp(), Errno::EINVAL),
            (
                rc_pair(),
                Mlx5Qp {
                    rq_shift: 3,
                    ..qp()
                },
                Errno::EINVAL,
            ),
            (
                rc_pair(),
                Mlx5Qp {
                    rq_shift: 64,
                    ..qp()
                },
                Errno::EINVAL,
            ),
            (
                rc_pair(),
                Mlx5Qp {
                    sq_count: 1 << 26,
                    ..qp()
                },
                Errno::EINVAL,
            ),
            (
                rc_pair(),
                Mlx5Qp {
                    doorbell: BUFFER - 4,
                    ..qp()
                },
                Errno::EINVAL,
            ),
            (
                rc_pair(),
                Mlx5Qp {
                    doorbell: 0,
                    ..qp()
                },
                Errno::EFAULT,
            ),
            (rc_pair(), Mlx5Qp { buffer: 0, ..qp() }, Errno::EFAULT),
            (
                rc_pair(),
                Mlx5Qp {
                    buffer: READ_ONLY - 64,
                    ..qp()
                },
                Errno::EFAULT,
            ),
        ] {
            assert_eq!(
                client.create_qp(Way::Method, pair, private.as_bytes()),
                Err(errno),
                "{private:x?}"
            );
        }
        for len in 0..16 {
            let cut = client.create_srq(Way::Method, 1, 1, &srq().as_bytes()[..len]);
            assert_eq!(cut, Err(Errno::EINVAL));
        }
        assert_eq!(
            client.create_srq(Way::Command, 1, 1, &[]),
            Err(Errno::EINVAL)
        );
        assert_eq!(
            client.create_cq(Way::Command, u32::MAX, cq().as_bytes()),
            Err(Errno::EINVAL)
        );
        let small_entries = Mlx5Resize {
            buffer: BUFFER,
            cqe_size: 1,
            ..zeros()
        };
        assert_eq!(
            client.resize_cq(0, 1, small_entries.as_bytes()),
            Err(Errno::EINVAL)
        );
        assert_eq!((sandbox.requests(), sandbox.held()), (0, (0, 0)));
    });
}

#[test]
fn context_is_refused_with_devx_and_opens_without() {
    both_ways_on(MLX5, |_, mut client| {
        let mut open = |flags| {
            let private = Mlx5Context {
                flags,
                cqe_version: 1,
                lib_caps: 3,
                ..zeros()
            };
            let opened = client.command(&Command {
                driver_input: private.as_bytes(),
                ..command(cmd::GET_CONTEXT, &[0; 8])
            });
            opened.err()
        };
        assert_eq!([open(MLX5_DEVX), open(0)], [Some(Errno::EOPNOTSUPP), None]);
    });
}

#[test]
fn uar_is_an_object_that_its_method_or_the_last_close_destroys() {
    both_ways_on(MLX5, |sandbox, mut client| {
        let new = [handle(alloc_uar::HANDLE, 0), number(alloc_uar::TYPE, 0_u64)];
        client.method(alloc_uar::METHOD, &new).unwrap();
        assert_eq!(client.method(alloc_uar::METHOD, &new).unwrap()[0].data, 1);
        client
            .method(destroy_uar::METHOD, &[handle(destroy_uar::HANDLE, 1)])
            .unwrap();
        assert_eq!((sandbox.held(), sandbox.used()), ((1, 0), [1, 1, 0]));
        drop(client);
        assert_eq!(sandbox.held(), (0, 0));
    });
}
