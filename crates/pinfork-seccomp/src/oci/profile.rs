//! A seccomp profile as a document.

use std::fmt;

use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::merge::{ANOTHER_AGENT, Base};
use super::rule::{self, Action, Rule};
use crate::trap::is_trapped;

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
    syscalls: Option<Vec<Value>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Family {
    architecture: String,
    sub_architectures: Option<Vec<String>>,
}

impl Profile {
    /// The longest text that [`from_json`](Self::from_json) takes. Docker's profile is 13 KiB.
    pub const MAX_BYTES: usize = 4 << 20;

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

    /// Reads a profile. A byte order mark and CRLF line ends are fine.
    pub fn from_json(text: &[u8]) -> Result<Self, ProfileError> {
        if text.len() > Self::MAX_BYTES {
            return Err(ProfileError::whole("it is longer than 4 MiB"));
        }
        let text: &[u8] = text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text);
        let fields: Map<String, Value> = serde_json::from_slice(text)
            .map_err(|error| ProfileError::whole(format!("it is no JSON object: {error}")))?;
        if fields.contains_key("linux") && !fields.contains_key("defaultAction") {
            let why = "it is a container's whole config.json; give only its linux.seccomp";
            return Err(ProfileError::whole(why));
        }
        let profile = Self(fields);
        profile.base(None)?;
        Ok(profile)
    }

    /// This profile, with the calls that pinfork answers sent to the agent at `listener_path`.
    ///
    /// A call that this profile denies stays denied in the same way. One that it allows is either
    /// allowed or notifies, and the supervisor lets it continue unless it is about NETLINK_RDMA.
    /// Merging the result again changes nothing.
    ///
    /// It fails where that cannot be promised, and if NETLINK_RDMA itself is denied.
    pub fn merge(&self, listener_path: &str) -> Result<Self, ProfileError> {
        let rules: Vec<Value> = self.base(Some(listener_path))?.merge()?;
        let mut fields: Map<String, Value> = self.0.clone();
        fields.insert("syscalls".into(), rules.into());
        fields.insert("listenerPath".into(), listener_path.into());
        Ok(Self(fields))
    }

    /// The text that the runtime passes to the agent, as [`Handshake::metadata`](super::Handshake::metadata).
    pub fn listener_metadata(&self) -> &str {
        let text: Option<&Value> = self.0.get("listenerMetadata");
        text.and_then(Value::as_str).unwrap_or_default()
    }

    /// Replaces [`listener_metadata`](Self::listener_metadata).
    pub fn set_listener_metadata(&mut self, text: &str) {
        self.0.insert("listenerMetadata".into(), text.into());
    }

    fn base(&self, listener_path: Option<&str>) -> Result<Base, ProfileError> {
        let mut json: Map<String, Value> = self.0.clone();
        let syscalls: Option<Value> = json.remove("syscalls");
        let mut json = Value::from(json);
        rule::check_spelling(&json).map_err(ProfileError::whole)?;
        json["syscalls"] = syscalls.unwrap_or_default();
        let frame = Frame::deserialize(json).map_err(|e| ProfileError::whole(e.to_string()))?;

        let default = Action::new(
            &frame.default_action,
            frame.default_errno_ret,
            frame.default_errno,
        )
        .map_err(|why| ProfileError::field("defaultAction", why))?;
        if default.notifies() {
            return Err(ProfileError::field("defaultAction", ANOTHER_AGENT));
        }
        let rules = frame
            .syscalls
            .iter()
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
            let name: &str = architecture.trim_start_matches("SCMP_ARCH_");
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

/// Why a profile cannot be read or merged. It names the rule and says what to change.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{place}: {why}")]
pub struct ProfileError {
    index: Option<usize>,
    place: String,
    why: String,
}

impl ProfileError {
    /// The position in `syscalls` of the rule at fault, if it is a rule.
    pub fn rule_index(&self) -> Option<usize> {
        self.index
    }

    fn whole(why: impl Into<String>) -> Self {
        Self::field("not a usable seccomp profile", why)
    }

    pub(super) fn field(place: &str, why: impl Into<String>) -> Self {
        Self {
            index: None,
            place: place.into(),
            why: why.into(),
        }
    }

    pub(super) fn rule(index: usize, names: &[String], why: impl Into<String>) -> Self {
        // A rule can have hundreds of names. Those that we trap are the ones that matter.
        let name: Option<&String> = names.iter().find(|name| is_trapped(name)).or(names.first());
        let others: &str = if names.len() > 1 { " and others" } else { "" };
        let about = |name: &String| format!(" ({}{others})", name.escape_debug());
        Self {
            index: Some(index),
            place: format!("syscalls[{index}]{}", name.map(about).unwrap_or_default()),
            why: why.into(),
        }
    }
}
