//! The findings for a program. Members may be added, but none is ever removed or renamed.

use pinfork_mm::{Outcome, Report, Verdict};
use serde_json::{Map, Value, json};

use super::findings::{Answer, Findings, NOT_COVERED, describe};
use super::gpu::GpuFindings;
use super::job::{Job, Server};
use super::libraries::{Fabric, Verbs};

pub(super) fn render(findings: &Findings, gpu: Option<&GpuFindings>) -> Value {
    let (verdict, provenance) = (findings.host.verdict(), findings.host.provenance());
    let reason = match verdict {
        Verdict::Refuted(refutation) => Some(refutation.to_string()),
        Verdict::Unconfirmed(obstacle) => Some(obstacle.cause().to_owned()),
        _ => None,
    };
    let sequence = match verdict {
        Verdict::Refuted(refutation) => refutation.sequence(),
        _ => &[],
    };
    let passed_over = (provenance.passed_over().iter())
        .map(|source| json!({"name": source.source(), "reason": source.reason().to_string()}));
    let report = findings.host.report();
    let steps = report.steps().map(|(step, outcome)| {
        let (outcome, reason) = describe(outcome);
        json!({"name": step.name(), "outcome": outcome, "reason": reason, "pin_source": findings.host.source_of(step)})
    });
    let (answer, silence) = split(&findings.answer);
    let variables = findings.variables.iter();
    let variables = variables.map(|variable| (variable.name.to_owned(), json!(variable.value)));
    let (advice, libraries) = (findings.advice(), &findings.libraries);
    json!({
        "conclusion": advice.conclusion,
        "next_steps": advice.steps,
        "copy_on_fork": verdict.name(),
        "reason": reason,
        "sequence": sequence,
        "pin_source": provenance.source(),
        "lost": provenance.lost().iter().map(|lost| lost.name()).collect::<Value>(),
        "passed_over": passed_over.collect::<Value>(),
        "steps": steps.collect::<Value>(),
        "left_out": left_out(report),
        "assumed": report.assumed().iter().map(ToString::to_string).collect::<Value>(),
        "not_covered": [NOT_COVERED],
        "kernel": {"release": findings.kernel_release, "answer": answer, "reason": silence},
        "run": {"works": findings.run_obstacle.is_none(), "reason": findings.why_run_cannot_work()},
        "rdma_core": libraries.verbs.first().map(verbs),
        "libibverbs": libraries.verbs.iter().map(verbs).collect::<Value>(),
        "libfabric": libraries.fabric.iter().map(fabric).collect::<Value>(),
        "has_unread_code": libraries.has_unread,
        "environment": variables.collect::<Map<_, _>>(),
        "job": findings.job.as_ref().map(|found| job(findings, found)),
        "gpu": gpu.map(GpuFindings::json),
    })
}

/// The number, or else why there is none.
fn split(answer: &Answer) -> (Option<u8>, Option<&str>) {
    match answer {
        Answer::Says(answer) => (Some(u8::from(*answer)), None),
        Answer::Silent(why) => (None, Some(why)),
    }
}

fn verbs(copy: &Verbs) -> Value {
    json!({
        "path": copy.path.to_string_lossy(),
        "version": copy.version,
        "asks_kernel": copy.asks,
        "drops_dontfork": copy.drops_dontfork,
    })
}

fn fabric(copy: &Fabric) -> Value {
    json!({
        "path": copy.path.to_string_lossy(),
        "version": copy.version,
        "asks_kernel": copy.asks,
        "aborts_at_fork": copy.aborts_at_fork,
    })
}

fn job(findings: &Findings, job: &Job) -> Value {
    let (answer, silence) = split(&findings.hears);
    let server = job.server.map(|server| match server {
        Server::Answers(_) => "serving",
        Server::StepsAside => "stepped-aside",
        Server::Dead => "dead",
        Server::Unknown => "unknown",
    });
    let huge_pages = (job.huge_pools.iter())
        .map(|pool| json!({"size": pool.page_size, "pinned": pool.pinned, "free": pool.free}));
    json!({
        "pid": job.pid,
        "name": job.name,
        "hears": {"answer": answer, "reason": silence, "inferred": findings.hears_is_inferred},
        "server": server,
        "mappings": {"used": job.mappings.used, "limit": job.mappings.limit},
        "memlock": {"used": job.memlock.used, "limit": job.memlock.limit},
        "hidden_from_children": job.hidden,
        "huge_pages": huge_pages.collect::<Value>(),
    })
}

/// The steps that could not be finished, any of which rules out a confirmation.
fn left_out(report: &Report) -> Value {
    let blocked = report.steps().filter_map(|(step, outcome)| match outcome {
        Outcome::Blocked(obstacle) => Some(format!("{}: {}", step.name(), obstacle.cause())),
        _ => None,
    });
    blocked.collect()
}
