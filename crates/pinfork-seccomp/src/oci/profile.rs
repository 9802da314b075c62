//! A seccomp profile as a document.

use std::fmt;

use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Map, Value, json};

use super::error::ProfileError;
use super::merge::{ANOTHER_AGENT, Base};
use super::rule::{self, Action, Rule};
use super::{format, json, typos};

/// Linux refuses it beside a listener, and crun passes it on. It does nothing for a container, which
/// has one thread when its filter is installed, and runc ignores it.
const TSYNC: &str = "SECCOMP_FILTER_FLAG_TSYNC";

/// Architectures whose programs can also reach sockets through `socketcall`.
const WITH_SOCKETCALL: &str = "X86 M68K MIPS MIPSEL PPC PPC64 PPC64LE S390 S390X SH SHEB";

/// A seccomp profile in Docker's, podman's or the OCI runtime specification's format.
///
/// Fields that pinfork does not know are kept. `Display` writes it as JSON.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Profile(Map<String, Value>);

/// The fields around `syscalls` that decide a merge.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Frame {
    default_action: String,
    default_errno_ret: Option<u32>,
    default_errno: Option<String>,
    architectures: Option<Vec<String>>,
    arch_map: Option<Vec<Family>>,
    listener_path: Option<String>,
    #[serde(rename = "listenerMetadata")]
    _listener_metadata: Option<String>,
    #[serde(rename = "flags")]
    _flags: Option<Vec<String>>,
    #[serde(rename = "syscalls")]
    _syscalls: Option<Vec<IgnoredAny>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", expecting = "an object")]
struct Family {
    architecture: String,
    sub_architectures: Option<Vec<String>>,
}

impl Profile {
    /// The longest text that [`from_json`](Self::from_json) takes. Docker's profile is 13 KiB.
    pub const MAX_BYTES: usize = json::MAX_BYTES;

    /// A profile that allows every call, of this machine's 32-bit programs too.
    pub fn allow_all() -> Self {
        let architectures: &[&str] = match std::env::consts::ARCH {
            "x86_64" => &["SCMP_ARCH_X86_64", "SCMP_ARCH_X86", "SCMP_ARCH_X32"],
            "aarch64" => &["SCMP_ARCH_AARCH64", "SCMP_ARCH_ARM"],
            _ => &[],
        };
        Self(Map::from_iter([
            ("defaultAction".into(), json!("SCMP_ACT_ALLOW")),
            ("architectures".into(), json!(architectures)),
        ]))
    }

    /// Reads a profile, in UTF-8, or in UTF-16 with a byte order mark.
    pub fn from_json(text: &[u8]) -> Result<Self, ProfileError> {
        let profile = Self(json::parse(text)?);
        profile.base(None)?;
        Ok(profile)
    }

    /// This profile, with the calls that pinfork answers sent to the agent at `listener_path`.
    ///
    /// A call that this profile denies stays denied in the same way. One that it allows is either
    /// allowed or notifies, and the supervisor lets it continue unless it is about NETLINK_RDMA.
    /// Merging the result again changes nothing, and a profile that an earlier pinfork merged is
    /// upgraded. `SECCOMP_FILTER_FLAG_TSYNC`, which Linux refuses beside a listener, is dropped.
    ///
    /// It fails where that cannot be promised, and if NETLINK_RDMA itself is denied.
    pub fn merge(&self, listener_path: &str) -> Result<Self, ProfileError> {
        let base = self.base(Some(listener_path))?;
        let rules = match base.has_earlier_traps() {
            false => base.merge()?,
            true => {
                let restored = self
                    .with_rules(base.undo_merge()?)
                    .base(Some(listener_path))?;
                // The rule that the cause names is the restored profile's, which nobody has seen.
                restored.merge().map_err(|error| {
                    let why = format!("cannot be upgraded, so merge its base instead ({error})");
                    ProfileError::field("syscalls", why)
                })?
            }
        };
        let mut merged = self.with_rules(rules);
        merged.0.insert("listenerPath".into(), listener_path.into());
        let metadata = format::with_mark(self.listener_metadata());
        merged.0.insert("listenerMetadata".into(), metadata.into());
        if let Some(Value::Array(flags)) = merged.0.get_mut("flags") {
            flags.retain(|flag| flag != TSYNC);
        }
        if json::written_len(&merged.0, Self::MAX_BYTES - "\n".len()).is_none() {
            let why = "once merged and indented it is longer than 4 MiB; shorten this field";
            let length = |value| json::written_len(value, Self::MAX_BYTES).unwrap_or(usize::MAX);
            let longest = merged.0.iter().max_by_key(|(_, value)| length(*value));
            let key = longest.map(|(key, _)| key.escape_debug().to_string());
            return Err(ProfileError::field(&key.unwrap_or_default(), why));
        }
        Ok(merged)
    }

    /// What will not work in a container that has this profile, once it is merged. Each is one
    /// sentence for an operator, which names the calls.
    pub fn warnings(&self) -> Vec<String> {
        self.base(None).map(|b| b.warnings()).unwrap_or_default()
    }

    /// What runtimes will skip without a word: unknown keys, missing numbers and names that no call
    /// can have. Each is one sentence, which names the place. Ask the base, since a merge moves
    /// and rewrites rules.
    pub fn typos(&self) -> Vec<String> {
        typos::find(&self.0)
    }

    /// The text that the runtime passes to the agent, as [`Handshake::metadata`](super::Handshake::metadata).
    ///
    /// In a merged profile's `listenerMetadata` it follows a mark of the format.
    pub fn listener_metadata(&self) -> &str {
        format::without_mark(self.whole_metadata())
    }

    /// Replaces [`listener_metadata`](Self::listener_metadata).
    pub fn set_listener_metadata(&mut self, text: &str) {
        let whole = match format::after_mark(self.whole_metadata()) {
            Some(_) => format::with_mark(text),
            None => text.into(),
        };
        self.0.insert("listenerMetadata".into(), whole.into());
    }

    fn whole_metadata(&self) -> &str {
        let text = self.0.get("listenerMetadata");
        text.and_then(Value::as_str).unwrap_or_default()
    }

    fn with_rules(&self, rules: Vec<Value>) -> Self {
        let fields = self
            .frame()
            .map(|(key, value)| (key.clone(), value.clone()));
        Self(fields.chain([("syscalls".into(), rules.into())]).collect())
    }

    fn frame(&self) -> impl Iterator<Item = (&String, &Value)> {
        self.0.iter().filter(|(key, _)| *key != "syscalls")
    }

    fn base(&self, listener_path: Option<&str>) -> Result<Base, ProfileError> {
        rule::check_spelling(self.frame()).map_err(ProfileError::whole)?;
        let frame: Frame = json::read(&self.0).map_err(ProfileError::whole)?;
        let default = Action::new(
            &frame.default_action,
            frame.default_errno_ret,
            frame.default_errno,
        )
        .map_err(|why| ProfileError::field("defaultAction", why))?;
        if default.notifies() {
            return Err(ProfileError::field("defaultAction", ANOTHER_AGENT));
        }
        let rules = (self.0.get("syscalls").and_then(Value::as_array))
            .into_iter()
            .flatten()
            .enumerate()
            .map(|(index, json)| {
                Rule::new(json).map_err(|why| {
                    let names = Vec::<String>::deserialize(&json["names"]).unwrap_or_default();
                    ProfileError::rule(index, &names, why)
                })
            });
        let families = frame.arch_map.into_iter().flatten();
        let mut architectures = families
            .flat_map(|f| {
                f.sub_architectures
                    .into_iter()
                    .flatten()
                    .chain([f.architecture])
            })
            .chain(frame.architectures.into_iter().flatten())
            // Runtimes always add the machine's own.
            .chain([std::env::consts::ARCH.replace("powerpc", "ppc")]);
        let has_socketcall = |architecture: String| {
            let name = architecture.trim_start_matches("SCMP_ARCH_");
            WITH_SOCKETCALL
                .split(' ')
                .any(|known| known.eq_ignore_ascii_case(name))
        };
        Ok(Base {
            default,
            rules: rules.collect::<Result<_, _>>()?,
            has_socketcall: architectures.any(has_socketcall),
            has_our_listener: frame.listener_path.as_deref() == listener_path,
        })
    }
}

impl fmt::Display for Profile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&serde_json::to_string_pretty(&self.0).map_err(|_| fmt::Error)?)
    }
}
