//! What the findings mean for the person who asked, and what to do next.

use pinfork_mm::Verdict;

use super::findings::{Answer, Findings};
use super::rdma_core::{ASKS_SINCE, TRUSTS_SINCE};

const WORKAROUND: &str = "set RDMAV_FORK_SAFE=1 (FI_EFA_FORK_SAFE=1 on EFA) so that children get \
    no registered memory, or start them with spawn instead of fork";

/// The verdict in a sentence or two.
pub(super) fn summary(findings: &Findings) -> &'static str {
    match (findings.host.verdict(), &findings.answer) {
        (Verdict::Confirmed(_), Answer::Says(true)) => {
            "Registered memory is safe across fork here, and programs are already told so."
        }
        (Verdict::Confirmed(_), _) => {
            "Registered memory is safe across fork here, but the kernel does not say so. \
             RDMA libraries therefore assume the worst, and some abort at the first fork."
        }
        (Verdict::Refuted(_), _) if is_control(findings) => {
            "That is the right result for vmsplice, which is no real pin. It shows that the \
             experiment can tell the difference, and says nothing against this machine."
        }
        (Verdict::Refuted(_), _) => {
            "A fork moved this process off its pinned pages. An RDMA program that forks here can \
             lose data without any error."
        }
        _ => {
            "The experiment could not run to its end. That does not mean that fork is unsafe \
             here, but without evidence pinfork answers 0."
        }
    }
}

/// The most useful step comes first.
pub(super) fn next_steps(findings: &Findings) -> Vec<String> {
    if is_control(findings) {
        return vec![
            "Run `pinfork doctor` without --pin-sources for this machine's verdict.".into(),
        ];
    }
    let kernel_says_1 = matches!(findings.answer, Answer::Says(true));
    let mut steps: Vec<String> = Vec::new();
    match findings.host.verdict() {
        Verdict::Confirmed(_) if kernel_says_1 && findings.is_supervised => steps.push(
            "Start the job the way that this was started. The 1 may come from an outer `pinfork run` \
             or agent, and not from the kernel."
                .into(),
        ),
        Verdict::Confirmed(_) if kernel_says_1 => steps.push(
            "You do not need `pinfork run` here. If a job still aborts, run `pinfork doctor` inside \
             its container or sandbox, which may answer differently."
                .into(),
        ),
        Verdict::Confirmed(_) if findings.run_obstacle.is_none() => {
            steps.push("Start the job as `pinfork run -- COMMAND`.".into());
        }
        Verdict::Confirmed(_)
            if findings.is_supervised && matches!(findings.answer, Answer::Says(false)) =>
        {
            steps.push(
                "The 0 seems to come from an outer `pinfork run` or agent, which found no evidence \
                 where it started. Its warning says why."
                    .into(),
            );
        }
        Verdict::Confirmed(_) => steps.extend([
            "`pinfork run` cannot work here, so the answer has to come from outside: have the host \
             load the ib_core module, or the sandbox embed pinfork's provider."
                .into(),
            format!("Until then, {WORKAROUND}."),
        ]),
        Verdict::Unconfirmed(obstacle) => steps.extend([
            format!("To get a verdict, {}.", obstacle.advice()),
            match kernel_says_1 {
                true => "Until then, do not add `pinfork run`: programs already hear 1 here.".into(),
                false => format!("Until then, {WORKAROUND}."),
            },
        ]),
        _ if kernel_says_1 => steps.push(
            "The kernel answers 1 all the same, so libraries will not protect you. Do not fork after \
             registering memory, and send this report to whoever makes the kernel or sandbox."
                .into(),
        ),
        _ => steps.extend([
            "Move to Linux 5.12 or later, or to a sandbox that copies pinned pages at fork.".into(),
            format!("Until then, {WORKAROUND}."),
        ]),
    }
    let job_hears_1 = match findings.host.verdict() {
        Verdict::Confirmed(_) => kernel_says_1 || findings.run_obstacle.is_none(),
        _ => false,
    };
    if job_hears_1 {
        steps.extend(about_rdma_core(findings));
    }
    steps
}

/// What still stands between a 1 and a job that forks freely.
fn about_rdma_core(findings: &Findings) -> Vec<String> {
    let Some(version @ ..TRUSTS_SINCE) = findings.rdma_core.as_ref().and_then(|r| r.version) else {
        return Vec::new();
    };
    if version < ASKS_SINCE {
        return vec![format!(
            "Upgrade rdma-core to {TRUSTS_SINCE} or later: {version} never asks the kernel, so no \
             answer reaches it. Until then, {WORKAROUND}."
        )];
    }
    let upgrade = format!(
        "If mappings run out, or children crash or hang, upgrade rdma-core to {TRUSTS_SINCE} or \
         later: {version} hides registered memory from children when asked to, even after a 1."
    );
    let set = findings.variables.iter().filter(|(v, _)| v.is_workaround);
    let unset = set.map(|(v, _)| format!("Unset {}: a job that hears 1 does not need it.", v.name));
    unset.chain([upgrade]).collect()
}

fn is_control(findings: &Findings) -> bool {
    findings.host.provenance().source() == Some("vmsplice")
}
