//! The queue pairs, completion queues and other objects that exist on a device.

use alloc::vec::Vec;

use pinfork_nldev::{AttributeId as Id, Attributes, Command};

/// In the order of Linux's `rdma_restrack_type`, which is that of a summary.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ResourceKind {
    Pd,
    Cq,
    Qp,
    CmId,
    Mr,
    Ctx,
    Srq,
    /// Counters bound to queue pairs. A device never has any, but guests can ask.
    CounterSet,
}

/// How a kind of resource is asked for and listed: Linux's `fill_entries`.
pub(crate) struct Layout {
    pub(crate) name: &'static str,
    pub(crate) command: Command,
    pub(crate) table: Id,
    pub(crate) entry: Id,
    pub(crate) id: Id,
    pub(crate) per_port: bool,
}

impl ResourceKind {
    pub(crate) const COUNTED: [Self; 7] = [
        Self::Pd,
        Self::Cq,
        Self::Qp,
        Self::CmId,
        Self::Mr,
        Self::Ctx,
        Self::Srq,
    ];
    pub(crate) const ALL: [Self; 8] = {
        let [pd, cq, qp, cm_id, mr, ctx, srq] = Self::COUNTED;
        [pd, cq, qp, cm_id, mr, ctx, srq, Self::CounterSet]
    };

    #[rustfmt::skip]
    pub(crate) const fn layout(self) -> Layout {
        use Command as C;
        let (name, command, table, entry, id) = match self {
            Self::Pd => ("pd", C::RES_PD_GET, Id::RES_PD, Id::RES_PD_ENTRY, Id::RES_PDN),
            Self::Cq => ("cq", C::RES_CQ_GET, Id::RES_CQ, Id::RES_CQ_ENTRY, Id::RES_CQN),
            Self::Qp => ("qp", C::RES_QP_GET, Id::RES_QP, Id::RES_QP_ENTRY, Id::RES_LQPN),
            Self::CmId => ("cm_id", C::RES_CM_ID_GET, Id::RES_CM_ID, Id::RES_CM_ID_ENTRY, Id::RES_CM_IDN),
            Self::Mr => ("mr", C::RES_MR_GET, Id::RES_MR, Id::RES_MR_ENTRY, Id::RES_MRN),
            Self::Ctx => ("ctx", C::RES_CTX_GET, Id::RES_CTX, Id::RES_CTX_ENTRY, Id::RES_CTXN),
            Self::Srq => ("srq", C::RES_SRQ_GET, Id::RES_SRQ, Id::RES_SRQ_ENTRY, Id::RES_SRQN),
            Self::CounterSet => ("counter", C::STAT_GET, Id::STAT_COUNTER, Id::STAT_COUNTER_ENTRY, Id::STAT_COUNTER_ID),
        };
        let per_port = matches!(self, Self::Qp | Self::CmId | Self::CounterSet);
        Layout { name, command, table, entry, id, per_port }
    }

    pub(crate) fn listed_by(command: Command) -> Option<Self> {
        Self::COUNTED
            .into_iter()
            .find(|kind| kind.layout().command == command)
    }
}

/// A device's resources of one kind.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Resources {
    /// What a summary says, which may be more than are listed.
    pub(crate) count: u64,
    /// In the order of their ids.
    pub(crate) listed: Vec<Resource>,
}

impl Resources {
    pub(crate) fn get(&self, id: u32) -> Option<&Resource> {
        let found = self
            .listed
            .binary_search_by_key(&id, |resource| resource.id);
        self.listed.get(found.ok()?)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Resource {
    pub(crate) id: u32,
    /// 0 if it has none.
    pub(crate) port: u32,
    /// As they go into a reply.
    pub(crate) attributes: Vec<u8>,
}

impl Resource {
    /// Leaves room for the rest of a reply in the smallest datagram.
    const MAX_LEN: usize = 3584;

    /// The resource that `attributes` describe, unless they lack its number or fit in no reply.
    pub(crate) fn new(kind: ResourceKind, attributes: Vec<u8>) -> Option<Self> {
        const SMI_OR_GSI: [Option<u8>; 2] = [Some(0), Some(1)];

        let get = |id| Attributes::new(&attributes).get(id);
        let port = get(Id::PORT_INDEX)
            .and_then(|port| port.as_u32())
            .unwrap_or(0);
        let mut id = get(kind.layout().id)?.as_u32()?;
        // Every port has queue pairs 0 and 1, so `rdma_restrack_add` puts the port into their ids.
        let qp_type = get(Id::RES_TYPE).and_then(|qp_type| qp_type.as_u8());
        if kind == ResourceKind::Qp && SMI_OR_GSI.contains(&qp_type) {
            id |= port << 24;
        }
        (attributes.len() <= Self::MAX_LEN).then_some(Self {
            id,
            port,
            attributes,
        })
    }
}
