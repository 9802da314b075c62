//! What will not work under a profile that can nevertheless be merged.

use super::merge::Base;
use super::pattern::{Pattern, Values};
use super::rule::Rule;

/// Any address.
const POINTER: u64 = 0x7fff_f000;
/// Stands for each number that pinfork may give the socket.
const SOCKET: u64 = u64::MAX;

/// What libnl calls for libibverbs, in `nl_connect`, `nl_sendmsg` and `nl_recv`.
const LIBIBVERBS: [(&str, &[u64]); 7] = [
    ("socket", &[16, 0x8_0003, 20]), // SOCK_RAW | SOCK_CLOEXEC
    ("setsockopt", &[SOCKET, 1, 7, POINTER, 4]), // SO_SNDBUF
    ("bind", &[SOCKET, POINTER, 12]),
    ("getsockname", &[SOCKET, POINTER, POINTER]),
    ("sendmsg", &[SOCKET, POINTER, 0]),
    ("recvmsg", &[SOCKET, POINTER, 0x22]), // MSG_PEEK | MSG_TRUNC
    ("recvmsg", &[SOCKET, POINTER, 0]),
];

/// What a thread that has others is made to call, to move its socket to a trapped number.
const MOVING: [(&str, &[u64]); 2] = [
    ("fcntl", &[3, 1030, SOCKET]), // F_DUPFD_CLOEXEC
    ("close", &[3]),
];

/// What a runtime calls under the filter only if there is a listener to hand over: runc in
/// `syncParentSeccomp`, and crun in `libcrun_apply_seccomp`.
const RUNTIMES: [(&str, &str, &[u64]); 3] = [
    ("runc", "read", &[3, POINTER, 32]),
    ("runc 1.2 or later", "recvfrom", &[3, 0, 0, 0x22]),
    ("crun", "wait4", &[2, POINTER, 0]),
];

impl Base {
    pub(super) fn warnings(&self) -> Vec<String> {
        let mut warnings = Vec::new();
        let denied = LIBIBVERBS
            .iter()
            .filter(|(call, args)| self.may_deny(call, args));
        let mut denied: Vec<_> = denied.map(|(call, _)| *call).collect();
        denied.dedup();
        if !denied.is_empty() {
            warnings.push(format!(
                "the profile denies {}, which libibverbs needs to ask, so it will hear nothing; \
                 allow that in the base",
                denied.join(", ")
            ));
        }
        for (runtime, call, arguments) in RUNTIMES {
            if self.may_deny(call, arguments) {
                warnings.push(format!(
                    "the profile denies {call}, which {runtime} needs to hand a container to the \
                     agent; to use that runtime, allow it in the base"
                ));
            }
        }
        for (call, arguments) in MOVING {
            if self.may_deny(call, arguments) {
                warnings.push(format!(
                    "the profile denies {call}, which a program with threads is made to call when \
                     it opens a NETLINK_RDMA socket; allow it in the base"
                ));
            }
        }
        if let Ok(merged) = self.cut_all() {
            if !merged.left_out.is_empty() {
                warnings.push(format!(
                    "the filter has no room to trap {}, which will not work on a NETLINK_RDMA socket \
                     (libibverbs needs none of that); give them fewer conditions in the base",
                    merged.left_out.join(", ")
                ));
            }
            if merged.may_be_too_long {
                let warning = "the filter may pass Linux's 4,096 instructions, and then no container \
                               starts with it; try it first, or give the base fewer conditions";
                warnings.push(warning.into());
            }
        }
        warnings
    }

    /// Whether some container is denied this call. Arguments that are left out are 0.
    fn may_deny(&self, call: &str, arguments: &[u64]) -> bool {
        let live = |rule: &&Rule| rule.is_about(call) && rule.action != self.default;
        let rules: Vec<_> = self.rules.iter().filter(live).collect();
        let denies = |rule: &&Rule| !rule.action.permits() && !rule.action.notifies();
        let is_denied = |asked: Pattern, has_capabilities: bool| {
            let matches = |rule: &&Rule| {
                let mut patterns = rule.patterns().unwrap_or_default().into_iter();
                rule.applies(has_capabilities) && patterns.any(|p| p.meets_low(asked))
            };
            let matching: Vec<_> = rules.iter().copied().filter(matches).collect();
            // In libseccomp the first rule without conditions swallows the others.
            match matching.iter().find(|rule| !rule.has_conditions()) {
                Some(rule) => denies(rule),
                None if matching.is_empty() => !self.default.permits(),
                None => matching.iter().any(denies),
            }
        };
        Pattern::traps("getsockname").into_iter().any(|trap| {
            let Values::Bits { value: number, .. } = trap.0[0] else {
                return false;
            };
            let asked = Pattern(std::array::from_fn(|index| match arguments.get(index) {
                Some(&SOCKET) => Values::bits(u64::MAX, number),
                value => Values::bits(u64::MAX, value.copied().unwrap_or(0)),
            }));
            is_denied(asked, false) || is_denied(asked, true)
        })
    }
}
