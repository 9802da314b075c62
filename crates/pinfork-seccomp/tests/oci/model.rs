//! What a profile means, written without any of the merge's code. The fuzz target uses it too.

use serde_json::Value;

pub(crate) const ALLOW: u32 = 0x7fff_0000;
pub(crate) const LOG: u32 = 0x7ffc_0000;
pub(crate) const NOTIFY: u32 = 0x7fc0_0000;

/// In the order of libseccomp's `scmp_compare`, which starts at 1.
pub(crate) const OPERATORS: [&str; 7] = ["NE", "LT", "LE", "EQ", "GE", "GT", "MASKED_EQ"];

#[derive(Clone, Copy, Debug)]
pub(crate) struct Condition {
    pub(crate) argument: usize,
    pub(crate) operator: usize,
    pub(crate) value: u64,
    pub(crate) value_two: u64,
}

impl Condition {
    fn holds(self, arguments: [u64; 6]) -> bool {
        let (actual, value) = (arguments[self.argument], self.value);
        match OPERATORS[self.operator] {
            "NE" => actual != value,
            "LT" => actual < value,
            "LE" => actual <= value,
            "EQ" => actual == value,
            "GE" => actual >= value,
            "GT" => actual > value,
            _ => actual & value == self.value_two & value,
        }
    }

    fn is_vacuous(self) -> bool {
        OPERATORS[self.operator] == "MASKED_EQ" && self.value == 0
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Rule {
    pub(crate) call: String,
    pub(crate) action: u32,
    pub(crate) conditions: Vec<Condition>,
}

/// The rules that an engine and its runtime give libseccomp for one container on x86-64.
#[derive(Clone, Debug)]
pub(crate) struct Filter {
    pub(crate) default: u32,
    pub(crate) architectures: Vec<String>,
    pub(crate) rules: Vec<Rule>,
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn texts(list: &Value) -> Vec<&str> {
    items(list).filter_map(Value::as_str).collect()
}

fn action(name: &Value, errno: &Value) -> u32 {
    let errno = u32::try_from(errno.as_u64().unwrap_or(1) & 0xffff).unwrap();
    match name.as_str().unwrap().trim_start_matches("SCMP_ACT_") {
        "ALLOW" => ALLOW,
        "LOG" => LOG,
        "NOTIFY" => NOTIFY,
        "TRACE" => 0x7ff0_0000 | errno,
        "ERRNO" => 0x0005_0000 | errno,
        "TRAP" => 0x0003_0000,
        "KILL_PROCESS" => 0x8000_0000,
        _ => 0,
    }
}

fn applies(rule: &Value, caps: &[&str]) -> bool {
    let (includes, excludes) = (&rule["includes"], &rule["excludes"]);
    let arches: Vec<&str> = texts(&includes["arches"]);
    texts(&includes["caps"])
        .iter()
        .all(|cap| caps.contains(cap))
        && !texts(&excludes["caps"])
            .iter()
            .any(|cap| caps.contains(cap))
        && (arches.is_empty() || arches.contains(&"amd64"))
        && !texts(&excludes["arches"]).contains(&"amd64")
        && excludes["minKernel"].is_null()
}

fn conditions(rule: &Value) -> Option<Vec<Condition>> {
    let condition = |json: &Value| {
        let name: &str = json["op"].as_str()?.strip_prefix("SCMP_CMP_")?;
        let argument = usize::try_from(json["index"].as_u64().unwrap_or(0)).ok();
        Some(Condition {
            argument: argument.filter(|&argument| argument < 6)?,
            operator: OPERATORS.iter().position(|&known| known == name)?,
            value: json["value"].as_u64().unwrap_or(0),
            value_two: json["valueTwo"].as_u64().unwrap_or(0),
        })
    };
    items(&rule["args"]).map(condition).collect()
}

impl Filter {
    pub(crate) fn new(profile: &Value, caps: &[&str]) -> Self {
        let mut architectures: Vec<&str> = texts(&profile["architectures"]);
        for family in items(&profile["archMap"]) {
            if family["architecture"] == "SCMP_ARCH_X86_64" {
                architectures.extend(texts(&family["subArchitectures"]));
            }
        }
        let mut rules: Vec<Rule> = Vec::new();
        for rule in items(&profile["syscalls"]).filter(|rule| applies(rule, caps)) {
            // No runtime loads a profile with such a rule, merged or not.
            let Some(all) = conditions(rule) else {
                continue;
            };
            let uses = |c: &Condition| all.iter().filter(|o| o.argument == c.argument).count();
            let groups: Vec<Vec<Condition>> = match all.iter().any(|c| uses(c) > 1) {
                true => all.iter().map(|&condition| vec![condition]).collect(),
                false => vec![all.clone()],
            };
            for call in texts(&rule["names"])
                .into_iter()
                .chain(rule["name"].as_str())
            {
                rules.extend(groups.iter().map(|conditions| Rule {
                    call: call.into(),
                    action: action(&rule["action"], &rule["errnoRet"]),
                    conditions: conditions.clone(),
                }));
            }
        }
        let short = |name: &&str| name.trim_start_matches("SCMP_ARCH_").to_lowercase();
        Self {
            default: action(&profile["defaultAction"], &profile["defaultErrnoRet"]),
            architectures: architectures.iter().map(short).collect(),
            rules,
        }
    }

    /// What may happen to a call. More than one action means that rules overlap.
    pub(crate) fn actions(&self, call: &str, arguments: [u64; 6]) -> Vec<u32> {
        let live = || (self.rules.iter()).filter(|r| r.call == call && r.action != self.default);
        if let Some(rule) = live().find(|rule| rule.conditions.iter().all(|c| c.is_vacuous())) {
            return vec![rule.action];
        }
        let matching = live().filter(|rule| rule.conditions.iter().all(|c| c.holds(arguments)));
        let mut actions: Vec<u32> = matching.map(|rule| rule.action).collect();
        actions.sort_unstable();
        actions.dedup();
        actions.extend(actions.is_empty().then_some(self.default));
        actions
    }
}

pub(crate) fn permits(action: u32) -> bool {
    matches!(action, ALLOW | LOG)
}

/// The merge's promise for one call: nothing changes, except that permission may become a notification.
pub(crate) fn keeps_promise(before: &[u32], after: &[u32]) -> bool {
    let was_permitted: bool = before.iter().all(|&a| permits(a) || a == NOTIFY);
    let is_fine = |action: &u32| before.contains(action) || *action == NOTIFY;
    before == after || (was_permitted && after.iter().all(is_fine))
}
