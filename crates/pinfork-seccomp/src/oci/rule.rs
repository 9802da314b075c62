//! One entry of a profile's `syscalls`, read as runc, crun, Docker and podman read it.

use std::collections::BTreeSet;

use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::pattern::{Pattern, Values};
use super::{json, keys};

/// Marks the notifying rules that a merge wrote, so that the next merge knows them.
pub(super) const OUR_COMMENT: &str = "answered by pinfork";
pub(super) const NOTIFY: &str = "SCMP_ACT_NOTIFY";

/// The most names in `includes` and `excludes` of a rule that a merge compares with others. Linux
/// has 41 capabilities, and libseccomp knows fewer architectures.
const MAX_GUARD_NAMES: usize = 256;

const ACTIONS: [&str; 9] = [
    "SCMP_ACT_ALLOW",
    "SCMP_ACT_LOG",
    "SCMP_ACT_ERRNO",
    "SCMP_ACT_KILL",
    "SCMP_ACT_KILL_THREAD",
    "SCMP_ACT_KILL_PROCESS",
    "SCMP_ACT_TRAP",
    "SCMP_ACT_TRACE",
    NOTIFY,
];

/// What happens to a call. Two are equal only if every runtime finds them so.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Action {
    name: String,
    errno: u32,
    /// podman prefers this to the number; the others do not know it.
    errno_name: Option<String>,
}

impl Action {
    pub(super) fn new(
        name: &str,
        errno: Option<u32>,
        errno_name: Option<String>,
    ) -> Result<Self, String> {
        if !ACTIONS.contains(&name) {
            return Err(format!(
                "the action {name:?} is none of {}",
                ACTIONS.join(", ")
            ));
        }
        let has_errno = matches!(name, "SCMP_ACT_ERRNO" | "SCMP_ACT_TRACE");
        let eperm = libc::EPERM.cast_unsigned();
        Ok(Self {
            name: name.replace("KILL_THREAD", "KILL"),
            errno: errno.filter(|_| has_errno).unwrap_or(eperm),
            errno_name: errno_name.filter(|name| has_errno && !name.is_empty()),
        })
    }

    /// Whether the call reaches the kernel with nobody asked.
    pub(super) fn permits(&self) -> bool {
        matches!(&*self.name, "SCMP_ACT_ALLOW" | "SCMP_ACT_LOG")
    }

    pub(super) fn notifies(&self) -> bool {
        self.name == NOTIFY
    }
}

/// Docker's and podman's `includes` or `excludes`.
#[derive(Debug, Default, Deserialize)]
#[serde(rename_all = "camelCase", expecting = "an object")]
struct Guard {
    caps: Option<BTreeSet<String>>,
    arches: Option<BTreeSet<String>>,
    min_kernel: Option<String>,
}

impl Guard {
    const NO_NAMES: &BTreeSet<String> = &BTreeSet::new();

    fn caps(&self) -> &BTreeSet<String> {
        self.caps.as_ref().unwrap_or(Self::NO_NAMES)
    }

    fn arches(&self) -> &BTreeSet<String> {
        self.arches.as_ref().unwrap_or(Self::NO_NAMES)
    }

    fn len(&self) -> usize {
        self.caps().len() + self.arches().len()
    }

    fn is_empty(&self) -> bool {
        self.len() == 0 && self.min_kernel.is_none()
    }
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase", expecting = "an object")]
struct Comparison {
    index: Option<usize>,
    value: Option<u64>,
    value_two: Option<u64>,
    op: String,
}

impl Comparison {
    /// The argument and its values.
    fn values(&self) -> Result<(usize, Values), String> {
        let (index, value) = (self.index.unwrap_or(0), self.value.unwrap_or(0));
        if index > 5 {
            return Err(format!("it tests argument {index}, and the last is 5"));
        }
        let narrow = |value: u64| {
            u32::try_from(value).map_err(|_| {
                format!("it compares an int with {value}, which 32-bit architectures cut short")
            })
        };
        let values = match &*self.op {
            "SCMP_CMP_EQ" => Values::bits(u64::MAX, narrow(value)?.into()),
            "SCMP_CMP_MASKED_EQ" => {
                Values::bits(value, narrow(self.value_two.unwrap_or(0) & value)?.into())
            }
            "SCMP_CMP_NE" => Values::Not(narrow(value)?),
            "SCMP_CMP_LE" => Values::AtMost(narrow(value)?),
            "SCMP_CMP_GT" => Values::Above(narrow(value)?),
            // Neither is harmless: libseccomp takes them for conditions when it ranks rules.
            "SCMP_CMP_LT" | "SCMP_CMP_GE" if value == 0 => {
                return Err(format!("{} 0 never tells calls apart; remove it", self.op));
            }
            "SCMP_CMP_LT" => Values::AtMost(narrow(value)? - 1),
            "SCMP_CMP_GE" => Values::Above(narrow(value)? - 1),
            op => return Err(format!("the operator {op:?} is unknown")),
        };
        Ok((index, values))
    }
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Fields {
    name: Option<String>,
    names: Option<Vec<String>>,
    action: String,
    errno_ret: Option<u32>,
    errno: Option<String>,
    args: Option<Vec<Comparison>>,
    includes: Option<Guard>,
    excludes: Option<Guard>,
}

#[derive(Debug)]
pub(super) struct Rule {
    pub(super) names: Vec<String>,
    pub(super) action: Action,
    comparisons: Vec<Comparison>,
    includes: Guard,
    excludes: Guard,
    /// As it was written, with the fields that we do not know.
    pub(super) json: Map<String, Value>,
}

impl Rule {
    pub(super) fn new(json: &Value) -> Result<Self, String> {
        let object = json.as_object().ok_or("it is not a JSON object")?;
        check_spelling(object)?;
        // serde would also take an array for each of these, and no runtime does.
        let conditions = json["args"].as_array().into_iter().flatten();
        let mut nested = conditions.chain([&json["includes"], &json["excludes"]]);
        if nested.any(Value::is_array) {
            return Err("conditions, includes and excludes must be JSON objects".into());
        }
        let fields: Fields = json::read(object)?;
        let names: Vec<String> = match (fields.name, fields.names.unwrap_or_default()) {
            (None, names) => names,
            (Some(name), names) if name.is_empty() => names,
            (Some(name), names) if names.is_empty() => vec![name],
            _ => return Err("it has both \"name\" and \"names\"".into()),
        };
        Ok(Self {
            names,
            action: Action::new(&fields.action, fields.errno_ret, fields.errno)?,
            comparisons: fields.args.unwrap_or_default(),
            includes: fields.includes.unwrap_or_default(),
            excludes: fields.excludes.unwrap_or_default(),
            json: object.clone(),
        })
    }

    pub(super) fn is_about(&self, call: &str) -> bool {
        self.names.iter().any(|name| name == call)
    }

    pub(super) fn has_conditions(&self) -> bool {
        !self.comparisons.is_empty()
    }

    /// All but the calls and the conditions: what each piece of this rule repeats.
    pub(super) fn other_fields(&self) -> impl Iterator<Item = (&String, &Value)> {
        let is_other = |key: &str| !matches!(key, "name" | "names" | "args");
        self.json.iter().filter(move |(key, _)| is_other(key))
    }

    /// The calls that it matches, unless it is beyond a merge.
    pub(super) fn patterns(&self) -> Result<Vec<Pattern>, String> {
        if self.includes.len() + self.excludes.len() > MAX_GUARD_NAMES {
            return Err(format!(
                "its includes and excludes have more than {MAX_GUARD_NAMES} names; remove those \
                 that do not exist"
            ));
        }
        if self.comparisons.len() > 6 {
            return Err("it has more than six conditions, and crun drops the rest".into());
        }
        let conditions = self.comparisons.iter().map(Comparison::values);
        let conditions: Vec<(usize, Values)> = conditions.collect::<Result<_, _>>()?;
        let add =
            |pattern: Pattern, &(index, values): &(usize, Values)| pattern.with(index, values);
        let uses = |index: usize| conditions.iter().filter(|(i, _)| *i == index).count();
        // Once an argument is tested twice, runc and crun make a rule of each condition.
        if (0..6).any(|index| uses(index) > 1) {
            let alone = |condition| add(Pattern::ALL, condition);
            return Ok(conditions.iter().map(alone).collect());
        }
        Ok(vec![conditions.iter().fold(Pattern::ALL, add)])
    }

    /// Whether only some containers get this rule.
    pub(super) fn is_guarded(&self) -> bool {
        !(self.includes.is_empty() && self.excludes.is_empty())
    }

    /// Whether a container on this machine gets this rule, if it has all capabilities or none.
    pub(super) fn applies(&self, has_capabilities: bool) -> bool {
        // Engines use Go's names.
        let machine = match std::env::consts::ARCH {
            "x86_64" => "amd64",
            "aarch64" => "arm64",
            other => other,
        };
        let (includes, excludes) = (&self.includes, &self.excludes);
        let against = if has_capabilities { excludes } else { includes };
        against.caps().is_empty()
            && (includes.arches().is_empty() || includes.arches().contains(machine))
            && !excludes.arches().contains(machine)
            && excludes.min_kernel.is_none()
    }

    /// Whether one container might get both rules.
    pub(super) fn may_apply_with(&self, other: &Self) -> bool {
        let rules_out = |a: &Self, b: &Self| {
            let b_skips = |arch: &String| {
                let only = b.includes.arches();
                b.excludes.arches().contains(arch) || !(only.is_empty() || only.contains(arch))
            };
            let arches = a.includes.arches();
            !a.includes.caps().is_disjoint(b.excludes.caps())
                || (!arches.is_empty() && arches.iter().all(b_skips))
        };
        !rules_out(self, other) && !rules_out(other, self)
    }
}

/// A rule for `calls` and `pattern`, with the other fields of `source`.
pub(super) fn write(source: Option<&Rule>, calls: &[&str], pattern: Pattern) -> Value {
    let fields = source.into_iter().flat_map(Rule::other_fields);
    let mut rule: Value = fields.map(|(key, value)| (key, value.clone())).collect();
    rule["names"] = json!(calls);
    rule["args"] = comparisons(pattern);
    rule
}

/// The `args` of a rule that matches `pattern`.
fn comparisons(pattern: Pattern) -> Value {
    let comparison = |(index, values): (usize, Values)| {
        let plain = |op: &str, value: u64| json!({"index": index, "op": op, "value": value});
        match values {
            Values::ANY => None,
            Values::Bits { mask, value } => Some(
                json!({"index": index, "op": "SCMP_CMP_MASKED_EQ", "value": mask, "valueTwo": value}),
            ),
            Values::Not(value) => Some(plain("SCMP_CMP_NE", value.into())),
            Values::AtMost(value) => Some(plain("SCMP_CMP_LE", value.into())),
            Values::Above(value) => Some(plain("SCMP_CMP_GT", value.into())),
        }
    };
    (pattern.0.into_iter().enumerate().filter_map(comparison)).collect()
}

/// Go ignores the case of keys and crun does not, so `"Args"` is a condition to only some runtimes.
pub(super) fn check_spelling<'a>(
    fields: impl IntoIterator<Item = (&'a String, &'a Value)>,
) -> Result<(), String> {
    fn check_below(json: &Value) -> Result<(), String> {
        match json {
            Value::Array(items) => items.iter().try_for_each(check_below),
            Value::Object(fields) => check_spelling(fields),
            _ => Ok(()),
        }
    }
    fields.into_iter().try_for_each(|(key, value)| {
        // Through both cases, because Go also folds U+017F to s and U+212A to k.
        let folded = key.to_lowercase().to_uppercase();
        let mut keys = keys::all().map(|key| key.name);
        match keys.find(|known| known.eq_ignore_ascii_case(&folded)) {
            Some(known) if known != key => Err(format!(
                "runtimes disagree on the key {key:?}; spell it {known:?}"
            )),
            Some(_) => check_below(value),
            None => Ok(()),
        }
    })
}
