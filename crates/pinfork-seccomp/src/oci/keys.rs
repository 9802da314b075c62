//! The keys that the OCI runtime specification, Docker and podman give a profile.

/// What a key's value must be.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    Number,
    Text,
    List,
    Object,
    /// No runtime reads it.
    Remark,
}

#[derive(Debug)]
pub(super) struct Key {
    pub(super) name: &'static str,
    pub(super) kind: Kind,
    /// The keys of its object, or of each object in its list.
    pub(super) inner: &'static [Key],
}

const fn plain(name: &'static str, kind: Kind) -> Key {
    nested(name, kind, &[])
}

const fn nested(name: &'static str, kind: Kind, inner: &'static [Key]) -> Key {
    Key { name, kind, inner }
}

pub(super) const PROFILE: &[Key] = &[
    plain("defaultAction", Kind::Text),
    plain("defaultErrnoRet", Kind::Number),
    plain("defaultErrno", Kind::Text),
    plain("architectures", Kind::List),
    nested("archMap", Kind::List, FAMILY),
    plain("listenerPath", Kind::Text),
    plain("listenerMetadata", Kind::Text),
    plain("flags", Kind::List),
    nested("syscalls", Kind::List, RULE),
    plain("comment", Kind::Remark),
];

const FAMILY: &[Key] = &[
    plain("architecture", Kind::Text),
    plain("subArchitectures", Kind::List),
];

const RULE: &[Key] = &[
    plain("name", Kind::Text),
    plain("names", Kind::List),
    plain("action", Kind::Text),
    plain("errnoRet", Kind::Number),
    plain("errno", Kind::Text),
    nested("args", Kind::List, COMPARISON),
    nested("includes", Kind::Object, GUARD),
    nested("excludes", Kind::Object, GUARD),
    plain("comment", Kind::Remark),
];

const COMPARISON: &[Key] = &[
    plain("index", Kind::Number),
    plain("value", Kind::Number),
    plain("valueTwo", Kind::Number),
    plain("op", Kind::Text),
];

const GUARD: &[Key] = &[
    plain("caps", Kind::List),
    plain("arches", Kind::List),
    plain("minKernel", Kind::Text),
];

/// Every key that runtimes read, at whatever depth.
pub(super) fn all() -> impl Iterator<Item = &'static Key> {
    let keys = [PROFILE, FAMILY, RULE, COMPARISON, GUARD].into_iter();
    keys.flatten().filter(|key| key.kind != Kind::Remark)
}
