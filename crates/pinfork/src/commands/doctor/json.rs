//! The findings for a program. Members may be added, but none is ever removed or renamed.

use pinfork_mm::Verdict;
use serde_json::{Map, Value, json};

use super::advice;
use super::findings::{Answer, Findings, NOT_COVERED, describe};
use super::rdma_core::{ASKS_SINCE, TRUSTS_SINCE};

pub(super) fn render(findings: &Findings) -> Value {
    let (verdict, provenance) = (findings.host.verdict(), findings.host.provenance());
    let reason = match verdict {
        Verdict::Refuted(refutation) => Some(refutation.to_string()),
        Verdict::Unconfirmed(obstacle) => Some(obstacle.cause().to_owned()),
        _ => None,
    };
    let passed_over = (provenance.passed_over().iter())
        .map(|source| json!({"name": source.source(), "reason": source.reason().to_string()}));
    let steps = findings.host.report().steps().map(|(step, outcome)| {
        let (outcome, reason) = describe(outcome);
        json!({"name": step.name(), "outcome": outcome, "reason": reason})
    });
    let (answer, silence) = match &findings.answer {
        Answer::Says(answer) => (Some(u8::from(*answer)), None),
        Answer::Silent(why) => (None, Some(why)),
    };
    let rdma_core = findings.rdma_core.as_ref().map(|found| {
        json!({
            "path": found.path.to_string_lossy(),
            "version": found.version,
            "asks_kernel": found.is_at_least(ASKS_SINCE),
            "drops_dontfork": found.is_at_least(TRUSTS_SINCE),
        })
    });
    let variables = findings.variables.iter();
    let variables = variables.map(|(variable, value)| (variable.name.to_owned(), json!(value)));
    json!({
        "copy_on_fork": verdict.name(),
        "reason": reason,
        "pin_source": provenance.source(),
        "lost": provenance.lost().iter().map(|lost| lost.name()).collect::<Value>(),
        "passed_over": passed_over.collect::<Value>(),
        "steps": steps.collect::<Value>(),
        "not_covered": [NOT_COVERED],
        "kernel": {"release": findings.kernel_release, "answer": answer, "reason": silence},
        "run": {"works": findings.run_obstacle.is_none(), "reason": findings.run_obstacle},
        "rdma_core": rdma_core,
        "environment": variables.collect::<Map<_, _>>(),
        "next_steps": advice::next_steps(findings),
    })
}
