//! How Linux reads a request: which bytes are pointers, descriptors and handles.

use std::collections::BTreeMap;

use pinfork_provider::Errno;
use zerocopy::IntoBytes;

use crate::card::{CardFile, Extent, Object, Seen, State};
use crate::drivers::{self, Asked};
use crate::names::*;
use crate::structures::*;
use crate::sys::{copy_from_user, copy_to_user};
use crate::{EFA, MLX5, RXE};

/// What the driver stores in each byte of an output that it has nothing else to say in.
pub const FILLING: u8 = 0x5a;

#[derive(Clone, Copy, PartialEq)]
enum Role {
    Input,
    Output,
    Handle,
    EventFile,
    DmaBuf,
    Creates,
    Destroys,
    Opens,
}

/// Panics on an attribute that is not known to be safe.
fn role(driver: u32, method: MethodId, id: u16) -> Role {
    use Role::*;
    use {alloc_uar as uar, create_cq as cq, create_qp as qp, create_srq as srq};
    use {query_gid_entry as gid, query_gid_table as gids, reg_dmabuf_mr as dmabuf};

    match (method, id) {
        (efa_query_mr::METHOD, efa_query_mr::HANDLE) if driver == EFA => Handle,
        (efa_query_mr::METHOD, efa_query_mr::VALIDITY..=efa_query_mr::RDMA_RECV_IC_ID)
            if driver == EFA =>
        {
            Output
        }
        (uar::METHOD, uar::HANDLE) if driver == MLX5 => Creates,
        (uar::METHOD, uar::TYPE) if driver == MLX5 => Input,
        (uar::METHOD, uar::MMAP_OFFSET..=uar::PAGE_ID) if driver == MLX5 => Output,
        (destroy_uar::METHOD, destroy_uar::HANDLE) if driver == MLX5 => Destroys,
        (cq::METHOD, MLX5_CQ_UAR_INDEX) if driver == MLX5 => Input,

        (
            invoke_write::METHOD | get_context::METHOD | cq::METHOD | qp::METHOD | srq::METHOD,
            UHW_IN,
        ) => Input,
        (
            invoke_write::METHOD | get_context::METHOD | cq::METHOD | qp::METHOD | srq::METHOD,
            UHW_OUT,
        ) => Output,

        (invoke_write::METHOD, invoke_write::CORE_IN | invoke_write::WRITE_CMD)
        | (query_port::METHOD, query_port::PORT_NUM)
        | (query_port_speed::METHOD, query_port_speed::PORT_NUM)
        | (gids::METHOD, gids::ENTRY_SIZE | gids::FLAGS)
        | (gid::METHOD, gid::PORT | gid::GID_INDEX | gid::FLAGS)
        | (cq::METHOD, cq::CQE | cq::USER_HANDLE | cq::COMP_VECTOR | cq::FLAGS)
        | (qp::METHOD, qp::USER_HANDLE | qp::CAP | qp::TYPE | qp::FLAGS)
        | (srq::METHOD, srq::USER_HANDLE..=srq::TYPE)
        | (dmabuf::METHOD, dmabuf::OFFSET | dmabuf::LENGTH | dmabuf::IOVA | dmabuf::ACCESS_FLAGS)
        | (reg_mr::METHOD, reg_mr::IOVA..=reg_mr::ACCESS_FLAGS | reg_mr::FD_OFFSET) => Input,

        (invoke_write::METHOD, invoke_write::CORE_OUT)
        | (query_port::METHOD, query_port::RESP)
        | (query_port_speed::METHOD, query_port_speed::RESP)
        | (get_context::METHOD, get_context::NUM_COMP_VECTORS | get_context::CORE_SUPPORT)
        | (gids::METHOD, gids::ENTRIES | gids::NUM_ENTRIES)
        | (gid::METHOD, gid::ENTRY)
        | (cq::METHOD, cq::RESP_CQE)
        | (qp::METHOD, qp::RESP_CAP | qp::RESP_QP_NUM)
        | (srq::METHOD, srq::RESP_MAX_WR..=srq::RESP_SRQ_NUM)
        | (dmabuf::METHOD, dmabuf::LKEY | dmabuf::RKEY)
        | (reg_mr::METHOD, reg_mr::LKEY | reg_mr::RKEY)
        | (destroy_cq::METHOD, destroy_cq::RESP)
        | (destroy_qp::METHOD, destroy_qp::RESP)
        | (destroy_srq::METHOD, destroy_srq::RESP) => Output,

        (qp::METHOD, qp::XRCD..=qp::IND_TABLE)
        | (srq::METHOD, srq::PD..=srq::CQ)
        | (dmabuf::METHOD, dmabuf::PD)
        | (reg_mr::METHOD, reg_mr::PD) => Handle,

        (cq::METHOD, cq::COMP_CHANNEL | cq::EVENT_FD)
        | (qp::METHOD, qp::EVENT_FD)
        | (srq::METHOD, srq::EVENT_FD) => EventFile,

        (dmabuf::METHOD, dmabuf::FD) | (reg_mr::METHOD, reg_mr::FD) => DmaBuf,

        (cq::METHOD, cq::HANDLE)
        | (qp::METHOD, qp::HANDLE)
        | (srq::METHOD, srq::HANDLE)
        | (dmabuf::METHOD, dmabuf::HANDLE)
        | (reg_mr::METHOD, reg_mr::HANDLE) => Creates,

        (destroy_cq::METHOD, destroy_cq::HANDLE)
        | (destroy_qp::METHOD, destroy_qp::HANDLE)
        | (destroy_srq::METHOD, destroy_srq::HANDLE)
        | (destroy_mr::METHOD, destroy_mr::HANDLE)
        | (destroy_pd::METHOD, destroy_pd::HANDLE)
        | (destroy_ah::METHOD, destroy_ah::HANDLE)
        | (destroy_mw::METHOD, destroy_mw::HANDLE) => Destroys,

        (alloc_async_event::METHOD, alloc_async_event::FD_HANDLE) => Opens,
        _ => panic!("the driver got attribute {id:#x} of the method {method:x?}"),
    }
}

/// A request's inputs, and the addresses of its outputs, by attribute.
#[derive(Default)]
pub(crate) struct Bundle {
    inputs: BTreeMap<u16, Vec<u8>>,
    pub(crate) outputs: BTreeMap<u16, (u64, usize)>,
}

impl Bundle {
    pub(crate) fn input(&self, id: u16) -> &[u8] {
        self.inputs.get(&id).map_or(&[], Vec::as_slice)
    }
}

pub(crate) fn ioctl(state: &mut State, file: &CardFile, request: &mut [u8]) -> Result<(), Errno> {
    let header: Header = parse(request);
    assert_eq!(usize::from(header.length), request.len());
    assert_eq!(
        HEADER + ATTRIBUTE * usize::from(header.count),
        request.len()
    );
    assert_eq!(
        (header.reserved1, header.reserved2, header.driver),
        (0, 0, file.driver)
    );
    let method = (header.object, header.method);
    if state.is_linux_5_3 && matches!(method, get_context::METHOD | alloc_async_event::METHOD) {
        return Err(Errno::EPROTONOSUPPORT);
    }

    state.last = Seen::default();
    let (mut bundle, mut subject, mut dma_buf) = (Bundle::default(), None, None);
    for wire in request[HEADER..].chunks_exact_mut(ATTRIBUTE) {
        let mut attribute: Attribute = parse(wire);
        let Attribute { id, data, .. } = attribute;
        let len = usize::from(attribute.len);
        assert!(attribute.flags <= MANDATORY && attribute.reserved == 0);
        assert!(!state.last.ids.contains(&id));
        state.last.ids.push(id);
        match role(file.driver, method, id) {
            Role::Input => {
                let inline = data.as_bytes().get(..len).map(<[u8]>::to_vec);
                bundle
                    .inputs
                    .insert(id, inline.unwrap_or_else(|| copy_from_user(data, len)));
            }
            Role::Output => {
                copy_to_user(data, &vec![FILLING; len]);
                bundle.outputs.insert(id, (data, len));
                attribute.flags |= VALID_OUTPUT;
                wire.copy_from_slice(attribute.as_bytes());
            }
            Role::Handle => {}
            Role::EventFile => state.use_event_file(data.cast_signed()),
            Role::DmaBuf => dma_buf = Some(parse::<i32>(data.as_bytes())),
            role => subject = Some((role, attribute, wire)),
        }
    }
    state.last.driver_in = bundle.input(UHW_IN).to_vec();
    if method == invoke_write::METHOD {
        state.last.core_in = bundle.input(invoke_write::CORE_IN).to_vec();
        return invoke(state, file, &bundle);
    }
    drivers::check_private_data(file.driver, same_command(method), &state.last.driver_in);

    let Some((role, mut attribute, wire)) = subject else {
        assert_ne!(method, destroy_uar::METHOD);
        state.work()?;
        let makes_something = matches!(method, alloc_async_event::METHOD | alloc_uar::METHOD);
        return if makes_something {
            Err(Errno::EINVAL)
        } else {
            Ok(())
        };
    };
    if role == Role::Destroys {
        return state.destroy(file.number, header.object, attribute.data);
    }
    state.work()?;
    attribute.data = if role == Role::Opens {
        i64::from(state.new_event_file()).cast_unsigned()
    } else {
        let object = made_by_method(state, file, method, &bundle, dma_buf)?;
        state.create(file.number, object).into()
    };
    wire.copy_from_slice(attribute.as_bytes());
    Ok(())
}

/// The command that takes the same private data as `method`.
fn same_command(method: MethodId) -> u32 {
    match method {
        get_context::METHOD => cmd::GET_CONTEXT,
        create_cq::METHOD => cmd::CREATE_CQ,
        create_qp::METHOD => cmd::CREATE_QP,
        create_srq::METHOD => cmd::CREATE_SRQ,
        _ => cmd::QUERY_PORT,
    }
}

fn made_by_method(
    state: &mut State,
    file: &CardFile,
    method: MethodId,
    bundle: &Bundle,
    dma_buf: Option<i32>,
) -> Result<Object, Errno> {
    let word = |id| parse::<u32>(bundle.input(id));
    let long = |id| parse::<u64>(bundle.input(id));
    let asked = match (method, dma_buf) {
        (_, Some(descriptor)) => {
            assert!(method != reg_mr::METHOD || bundle.input(reg_mr::ADDR).is_empty());
            return drivers::dma_buf_region(file.driver, descriptor);
        }
        (reg_dmabuf_mr::METHOD, None) => return Err(Errno::EINVAL),
        (reg_mr::METHOD, None) => {
            let [start, len, iova] = [reg_mr::ADDR, reg_mr::LENGTH, reg_mr::IOVA].map(long);
            return Ok(region(start, len, iova, word(reg_mr::ACCESS_FLAGS)));
        }
        (create_cq::METHOD, _) => Asked::Cq(word(create_cq::CQE)),
        (create_qp::METHOD, _) => Asked::Qp(ExCreateQp {
            capacity: parse(bundle.input(create_qp::CAP)),
            kind: long(create_qp::TYPE).try_into().unwrap(),
            is_srq: state.last.ids.contains(&create_qp::SRQ).into(),
            ..zeros()
        }),
        (create_srq::METHOD, _) => {
            assert_eq!(long(create_srq::TYPE), u64::from(BASIC_SRQ));
            Asked::Srq(word(create_srq::MAX_WR), word(create_srq::MAX_SGE))
        }
        _ => return Ok(Object::new(object::UAR)),
    };
    drivers::queue(state, file.driver, asked, bundle)
}

fn invoke(state: &mut State, file: &CardFile, bundle: &Bundle) -> Result<(), Errno> {
    let number = parse::<u32>(bundle.input(invoke_write::WRITE_CMD));
    let input = bundle.input(invoke_write::CORE_IN);
    let sizes = cmd::sizes(number).filter(|_| number != cmd::POST_SEND || file.driver == RXE);
    let (size, response) = sizes.unwrap_or_else(|| panic!("the driver got command {number:#x}"));
    let has_pointer = response > 0 && number & cmd::EXTENDED == 0;
    assert!(input.len() <= size, "the driver got {input:x?}");
    assert!(!has_pointer || parse::<u64>(input) == 0);
    drivers::check_private_data(file.driver, number, bundle.input(UHW_IN));

    let body = if has_pointer { &input[8..] } else { input };
    if let Some(kind) = destroyed_by(number) {
        return state.destroy(file.number, kind, parse::<u32>(body).into());
    }
    state.work()?;
    let made = match number {
        // Linux 7.2 reads the command's number as an array of descriptors.
        cmd::GET_CONTEXT if !state.is_linux_5_3 => return Err(Errno::EBADF),
        cmd::GET_CONTEXT | cmd::CREATE_COMP_CHANNEL => state.new_event_file().cast_unsigned(),
        _ => match made_by_command(state, file, number, bundle)? {
            Some(object) => state.create(file.number, object),
            None => return change(state, file, number, bundle),
        },
    };
    copy_to_user(bundle.outputs[&invoke_write::CORE_OUT].0, made.as_bytes());
    Ok(())
}

fn destroyed_by(command: u32) -> Option<u16> {
    Some(match command {
        cmd::DEALLOC_PD => object::PD,
        cmd::DESTROY_AH => object::AH,
        cmd::DEREG_MR => object::MR,
        cmd::DEALLOC_MW => object::MW,
        cmd::DESTROY_CQ => object::CQ,
        cmd::DESTROY_QP => object::QP,
        cmd::DESTROY_SRQ => object::SRQ,
        _ => return None,
    })
}

fn made_by_command(
    state: &mut State,
    file: &CardFile,
    number: u32,
    bundle: &Bundle,
) -> Result<Option<Object>, Errno> {
    let input = bundle.input(invoke_write::CORE_IN);
    let mut cq = |cqe, channel: i32| {
        if channel != -1 {
            state.use_event_file(channel.into());
        }
        Asked::Cq(cqe)
    };
    let asked = match number {
        cmd::ALLOC_PD => return Ok(Some(Object::new(object::PD))),
        cmd::CREATE_AH => return Ok(Some(Object::new(object::AH))),
        cmd::ALLOC_MW => return Ok(Some(Object::new(object::MW))),
        cmd::REG_MR => {
            let mr: RegMr = parse(input);
            return Ok(Some(region(mr.start, mr.length, mr.iova, mr.access)));
        }
        cmd::CREATE_CQ => {
            let CreateCq { cqe, channel, .. } = parse(input);
            cq(cqe, channel)
        }
        cmd::EX_CREATE_CQ => {
            let ExCreateCq { cqe, channel, .. } = parse(input);
            cq(cqe, channel)
        }
        cmd::CREATE_QP => Asked::Qp(parse(&input[8..])),
        cmd::EX_CREATE_QP => Asked::Qp(parse(input)),
        cmd::CREATE_SRQ => {
            let srq: CreateSrq = parse(input);
            Asked::Srq(srq.max_wr, srq.max_sge)
        }
        cmd::CREATE_XSRQ => {
            let srq: CreateXsrq = parse(input);
            assert_eq!(srq.kind, BASIC_SRQ);
            Asked::Srq(srq.max_wr, srq.max_sge)
        }
        _ => return Ok(None),
    };
    drivers::queue(state, file.driver, asked, bundle).map(Some)
}

/// The commands that neither create nor destroy.
fn change(state: &mut State, file: &CardFile, number: u32, bundle: &Bundle) -> Result<(), Errno> {
    let input = bundle.input(invoke_write::CORE_IN);
    match number {
        // It does not look at how the memory was pinned, like rxe before `ib_umem_check_rereg`.
        cmd::REREG_MR => {
            let asked: ReregMr = parse(input);
            assert_eq!(asked.flags & !(rereg::PD | rereg::ACCESS), 0);
            assert_eq!([asked.start, asked.length, asked.iova], [0; 3]);
            let region = state.find(file.number, object::MR, asked.mr.into())?;
            if let (Some(memory), true) = (&mut region.memory, asked.flags & rereg::ACCESS != 0) {
                memory.writable = is_writable(asked.access);
            }
        }
        cmd::RESIZE_CQ => drivers::resize_cq(state, file, parse(input), bundle)?,
        cmd::MODIFY_SRQ => drivers::modify_srq(state, file, parse(input), bundle)?,
        cmd::MODIFY_QP | cmd::EX_MODIFY_QP => {
            let asked: ModifyQp = parse(input);
            state.has_controlled_qkey |=
                asked.attr_mask & QP_QKEY != 0 && asked.qkey & CONTROLLED_QKEY != 0;
        }
        cmd::ATTACH_MCAST | cmd::DETACH_MCAST => {
            let Membership { gid, qp, mlid, .. } = parse(input);
            let groups = &mut state.find(file.number, object::QP, qp.into())?.groups;
            if number == cmd::ATTACH_MCAST {
                groups.insert((gid, mlid));
            } else if !groups.remove(&(gid, mlid)) {
                return Err(Errno::EINVAL);
            }
        }
        cmd::EX_QUERY_DEVICE => drivers::offer_everything(bundle),
        cmd::POST_SEND => {
            let post: PostSend = parse(input);
            assert_eq!(
                (post.wr_count, post.sge_count),
                (0, 0),
                "the driver got work requests"
            );
            assert!(
                (56..=4096).contains(&post.wqe_size),
                "the driver got {post:?}"
            );
        }
        _ => {}
    }
    state.check_pins();
    Ok(())
}

fn region(address: u64, len: u64, iova: u64, access: u32) -> Object {
    assert_eq!(address % 4096, iova % 4096);
    let memory = Extent {
        address,
        len: len.max(1),
        writable: is_writable(access),
    };
    Object {
        memory: Some(memory),
        iova,
        ..Object::new(object::MR)
    }
}

/// As `ib_access_writable`.
fn is_writable(flags: u32) -> bool {
    use access::*;
    assert_eq!(
        flags & ON_DEMAND,
        0,
        "the driver was asked to page on demand"
    );
    flags & (LOCAL_WRITE | REMOTE_WRITE | REMOTE_ATOMIC | MW_BIND) != 0
}
