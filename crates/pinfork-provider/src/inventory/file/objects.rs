//! `kernel_objects` and `resource_counts`, in both directions.

use alloc::format;
use alloc::string::String;
use alloc::vec::Vec;

use pinfork_nldev::{AttributeId as Id, Attributes, Type, Writer};

use super::format::MAX_OBJECTS;
use super::scalars::{Number, Scalar};
use super::shapes::{List, Table};
use super::words;
use crate::inventory::{Resource, ResourceKind};
use crate::{Device, InventoryError};

pub(super) type Objects = Table<List<Table<Scalar>, MAX_OBJECTS>>;

/// The module that makes the objects which every device has.
const USUAL_OWNER: &str = "ib_core";

#[derive(Clone, Copy, PartialEq)]
enum Presence {
    /// Linux always sends it. If the file has none, it is 0.
    Always,
    IfGiven,
}
use Presence::{Always, IfGiven};

/// The fields of a kernel object, in the order in which Linux sends their attributes.
type Fields = &'static [(&'static str, Id, Presence)];

const KINDS: [(ResourceKind, Fields); 3] = [
    (
        ResourceKind::Qp,
        &[
            ("port", Id::PORT_INDEX, IfGiven),
            ("lqpn", Id::RES_LQPN, Always),
            ("kernel_name", Id::RES_KERN_NAME, Always),
            ("rqpn", Id::RES_RQPN, IfGiven),
            ("rq_psn", Id::RES_RQ_PSN, IfGiven),
            ("sq_psn", Id::RES_SQ_PSN, Always),
            ("path_mig_state", Id::RES_PATH_MIG_STATE, IfGiven),
            ("type", Id::RES_TYPE, Always),
            ("state", Id::RES_STATE, Always),
        ],
    ),
    (
        ResourceKind::Cq,
        &[
            ("cqe", Id::RES_CQE, Always),
            ("users", Id::RES_USECNT, Always),
            ("poll_ctx", Id::RES_POLL_CTX, Always),
            ("dim", Id::DEV_DIM, Always),
            ("cqn", Id::RES_CQN, Always),
            ("kernel_name", Id::RES_KERN_NAME, Always),
        ],
    ),
    (
        ResourceKind::Pd,
        &[
            ("users", Id::RES_USECNT, Always),
            ("pdn", Id::RES_PDN, Always),
            ("kernel_name", Id::RES_KERN_NAME, Always),
        ],
    ),
];

/// The one of `known` that has the name `key`.
fn find<T: Copy>(
    known: &[T],
    name: impl Fn(T) -> &'static str,
    key: &str,
) -> Result<T, InventoryError> {
    known
        .iter()
        .copied()
        .find(|each| name(*each) == key)
        .ok_or_else(|| {
            let names: Vec<&str> = known.iter().copied().map(&name).collect();
            let key = Scalar::Text(key.into());
            InventoryError::new(
                "",
                format!("unknown field {key}, expected one of {}", names.join(", ")),
            )
        })
}

pub(super) fn read_objects(device: &mut Device, objects: Objects) -> Result<(), InventoryError> {
    for (key, List(entries)) in objects.0 {
        let (kind, fields) = find(&KINDS, |(kind, _)| kind.layout().name, &key)?;
        let mut listed = Vec::new();
        for (at, entry) in entries.iter().enumerate() {
            let place = |error: InventoryError| error.within(format_args!("{key}[{at}]"));
            listed.push((read_object(device, kind, fields, entry).map_err(place)?, at));
        }
        listed.sort_by_key(|(resource, _)| resource.id);
        if let Some([(_, first), (_, at)]) = listed.array_windows().find(|[a, b]| a.0.id == b.0.id)
        {
            let cause = format!("duplicate number: {key}[{first}] has it too");
            return Err(InventoryError::new(format!("{key}[{at}]"), cause));
        }
        let resources = &mut device.resources[kind as usize];
        resources.count = listed.len() as u64;
        resources.listed = listed.into_iter().map(|(resource, _)| resource).collect();
    }
    Ok(())
}

fn read_object(
    device: &Device,
    kind: ResourceKind,
    fields: Fields,
    entry: &Table<Scalar>,
) -> Result<Resource, InventoryError> {
    for (key, _) in &entry.0 {
        find(fields, |field| field.0, key)?;
    }
    let mut attributes = Vec::new();
    for &(key, id, presence) in fields {
        let given = entry
            .0
            .iter()
            .find(|entry| entry.0 == key)
            .map(|entry| &entry.1);
        if given.is_some() || presence == Always {
            put(&mut attributes, id, given).map_err(|cause| InventoryError::new(key, cause))?;
        }
    }
    let resource = Resource::new(kind, attributes)
        .ok_or_else(|| InventoryError::new("", "this object does not fit in a reply"))?;
    if resource.port != 0 && device.port(resource.port).is_none() {
        let cause = format!("the device has no port {}", resource.port);
        return Err(InventoryError::new("port", cause));
    }
    Ok(resource)
}

fn put(attributes: &mut Vec<u8>, id: Id, given: Option<&Scalar>) -> Result<(), String> {
    let number = given.unwrap_or(&Scalar::Number(0));
    let payload = match (id.policy().value_type(), given) {
        (Type::U8, _) if id == Id::DEV_DIM => [number.switch()?.into()].into(),
        (Type::U8, _) if id == Id::RES_TYPE => [words::QP_TYPES.number(number)?].into(),
        (Type::U8, _) if id == Id::RES_STATE => [words::QP_STATES.number(number)?].into(),
        (Type::U8, _) if id == Id::RES_POLL_CTX => [words::POLL_CONTEXTS.number(number)?].into(),
        (Type::U8, _) => [words::MIGRATION_STATES.number(number)?].into(),
        (Type::U32, _) => number.number::<u32>()?.to_ne_bytes().into(),
        (Type::U64, _) => number.number::<u64>()?.to_ne_bytes().into(),
        (_, None) => format!("{USUAL_OWNER}\0").into_bytes(),
        (_, Some(Scalar::Text(name))) if (1..64).contains(&name.len()) && !name.contains('\0') => {
            format!("{}\0", without_brackets(name)).into_bytes()
        }
        (_, Some(other)) => return Err(format!("{other} is not a name of 1 to 63 bytes")),
    };
    Writer::attributes(attributes, |writer| writer.bytes(id, &payload))
        .map_err(|error| format!("{error}"))?;
    Ok(())
}

/// `rdma` puts the name of a module in brackets.
fn without_brackets(name: &str) -> &str {
    let is_module =
        |name: &&str| !name.is_empty() && name.chars().all(|c| c == '_' || c.is_alphanumeric());
    let inside = name
        .strip_prefix('[')
        .and_then(|name| name.strip_suffix(']'));
    inside.filter(is_module).unwrap_or(name)
}

pub(super) fn read_counts(
    device: &mut Device,
    counts: Table<Number<u64>>,
) -> Result<(), InventoryError> {
    for (key, Number(count)) in counts.0 {
        let kind = find(&ResourceKind::COUNTED, |kind| kind.layout().name, &key)?;
        device.resources[kind as usize].count = count;
    }
    Ok(())
}

pub(super) fn write_counts(device: &Device) -> Table<Number<u64>> {
    let count = |kind: ResourceKind| {
        (
            kind.layout().name.into(),
            Number(device.resources(kind).count),
        )
    };
    Table(ResourceKind::COUNTED.map(count).into())
}

pub(super) fn write_objects(device: &Device) -> Objects {
    let list = |(kind, fields): (ResourceKind, Fields)| {
        let listed = device.resources(kind).listed.iter();
        let entries = listed.filter_map(|resource| write_object(fields, resource));
        (
            kind.layout().name.into(),
            List(entries.take(MAX_OBJECTS).collect()),
        )
    };
    Table(KINDS.map(list).into())
}

/// Nothing for a process's object, which means nothing on another machine.
fn write_object(fields: Fields, resource: &Resource) -> Option<Table<Scalar>> {
    let attributes = Attributes::new(&resource.attributes);
    attributes.get(Id::RES_KERN_NAME)?;
    let values = fields.iter().filter_map(|&(key, id, _)| {
        let attribute = attributes.get(id)?;
        let value = match id.policy().value_type() {
            Type::U8 => Scalar::Number(attribute.as_u8()?.into()),
            Type::U32 => Scalar::Number(attribute.as_u32()?.into()),
            Type::U64 => Scalar::Number(attribute.as_u64()?),
            _ => Scalar::Text(attribute.as_str()?.into()),
        };
        Some((key.into(), value))
    });
    Some(Table(values.collect()))
}
