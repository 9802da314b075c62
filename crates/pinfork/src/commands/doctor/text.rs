//! The findings for a person: the conclusion and the next step, and on request the grounds.

use pinfork_mm::{Gap, Verdict};

use super::findings::{Answer, Findings, NOT_COVERED, describe};
use super::gpu::GpuFindings;
use super::job::{Job, Server};
use super::libraries::Libraries;
use super::memory::KIB;
use super::page::Page;

pub(super) fn render(findings: &Findings, gpu: Option<&GpuFindings>, is_verbose: bool) -> String {
    let (mut page, advice) = (Page::default(), findings.advice());
    page.line("", advice.conclusion);
    page.numbered(&advice.steps);
    let more = if is_verbose {
        ""
    } else {
        " -v gives the grounds."
    };
    let verdict = findings.host.verdict();
    page.heading(format_args!(
        "Copy-on-fork: {} by the experiment.{more}",
        verdict.name()
    ));
    match verdict {
        Verdict::Refuted(refutation) => page.line("  Seen: ", refutation),
        Verdict::Unconfirmed(obstacle) if is_verbose => {
            page.line("  Cause: ", obstacle.cause());
            page.line(
                "  ",
                format_args!("To get a verdict, {}.", obstacle.advice()),
            );
        }
        _ => {}
    }
    if let Some(job) = &findings.job {
        process(&mut page, findings, job);
        libraries_and_variables(&mut page, findings, is_verbose);
    }
    if is_verbose {
        machine(&mut page, findings);
        sources(&mut page, findings);
        steps(&mut page, findings);
        gaps(&mut page, findings);
        page.heading("What no verdict covers");
        page.line("  ", NOT_COVERED);
    }
    if let Some(gpu) = gpu {
        gpu.text(&mut page);
    }
    page.0
}

fn answer(answer: &Answer) -> String {
    match answer {
        Answer::Says(answer) => format!("COPY_ON_FORK={}", u8::from(*answer)),
        Answer::Silent(why) => format!("none, which libraries take as 0 ({why})"),
    }
}

fn process(page: &mut Page, findings: &Findings, job: &Job) {
    page.row("process", format_args!("{} ({})", job.pid, job.name));
    let origin = match job.server {
        Some(Server::Answers(_)) => ", from pinfork",
        Some(Server::StepsAside) => ", from the kernel, to which the agent left it",
        None if findings.hears_is_inferred => {
            ", judging by this namespace: only root can enter its own"
        }
        Some(Server::Dead | Server::Unknown) | None => "",
    };
    page.row("its answer", answer(&findings.hears) + origin);
    let (mappings, memlock) = (job.mappings, job.memlock);
    let most = mappings
        .limit
        .map_or("an unknown maximum".into(), |most| most.to_string());
    let limit = memlock.limit.map_or("unlimited".into(), size);
    page.row("mappings", format_args!("{} of {most}", mappings.used));
    page.row(
        "memlock",
        format_args!("{limit}, with {} pinned", size(memlock.used)),
    );
    if job.hidden > 0 {
        page.row(
            "hidden memory",
            format_args!("{}, which no child gets", size(job.hidden)),
        );
    }
}

/// In the largest unit of which it is at least eight, rounded down.
pub(super) fn size(bytes: u64) -> String {
    let units = [("GiB", KIB * KIB * KIB), ("MiB", KIB * KIB)];
    let fitting = units.into_iter().find(|(_, unit)| bytes >= 8 * unit);
    let (name, unit) = fitting.unwrap_or(("KiB", KIB));
    format!("{} {name}", bytes / unit)
}

fn machine(page: &mut Page, findings: &Findings) {
    page.heading("This machine");
    page.row("kernel", &findings.kernel_release);
    page.row("its own answer", answer(&findings.answer));
    match findings.why_run_cannot_work() {
        None => page.row("pinfork run", "can work here"),
        Some(why) => page.row("pinfork run", format_args!("cannot work here: {why}")),
    }
    if findings.job.is_none() {
        libraries_and_variables(page, findings, true);
    }
}

fn libraries_and_variables(page: &mut Page, findings: &Findings, is_verbose: bool) {
    let Libraries { verbs, fabric, .. } = &findings.libraries;
    let word = |does: Option<bool>| does.map_or("unknown", |does| if does { "yes" } else { "no" });
    let mut library = |name,
                       path: &std::path::Path,
                       version: Option<String>,
                       facts: [(&str, Option<bool>); 2]| {
        let version = version.map_or(String::new(), |version| format!(" ({version})"));
        page.row(name, format_args!("{}{version}", path.display()));
        for (what, does) in facts.into_iter().filter(|_| is_verbose) {
            page.row("", format_args!("{what}: {}", word(does)));
        }
    };
    for copy in verbs {
        let facts = [
            ("asks the kernel", copy.asks),
            ("drops MADV_DONTFORK on hearing 1", copy.drops_dontfork),
        ];
        library(
            "libibverbs",
            &copy.path,
            copy.version.map(|v| format!("rdma-core {v}")),
            facts,
        );
    }
    for copy in fabric {
        let facts = [
            ("asks the kernel", Some(copy.asks)),
            ("can abort at a fork", Some(copy.aborts_at_fork)),
        ];
        library("libfabric", &copy.path, copy.version.clone(), facts);
    }
    if verbs.is_empty() {
        let why = if findings.job.is_some() {
            "none is mapped"
        } else {
            "not found on the library path"
        };
        page.row("libibverbs", why);
    }
    if findings.variables.is_empty() && is_verbose {
        page.row("variables", "none that bears on fork is set");
    }
    for variable in &findings.variables {
        let meaning = if is_verbose {
            format!(" ({})", variable.meaning)
        } else {
            String::new()
        };
        page.row(
            "variable",
            format_args!("{}={}{meaning}", variable.name, variable.value),
        );
    }
}

fn gaps(page: &mut Page, findings: &Findings) {
    let report = findings.host.report();
    // A skipped step has given its reason already.
    let is_listed = |gap: &Gap| report.steps().any(|(step, _)| gap.step() == Some(step));
    for gap in report.assumed().iter().filter(|gap| !is_listed(gap)) {
        page.line("  assumed  ", gap);
    }
    if let Verdict::Refuted(refutation) = report.verdict()
        && !refutation.sequence().is_empty()
    {
        page.heading("The shortest sequence that shows it");
        page.numbered(refutation.sequence());
    }
}

fn sources(page: &mut Page, findings: &Findings) {
    page.heading("Pin sources");
    let provenance = findings.host.provenance();
    for source in provenance.passed_over() {
        page.row(
            source.source(),
            format_args!("passed over: {}", source.reason()),
        );
    }
    let lost = provenance
        .lost()
        .iter()
        .map(ToString::to_string)
        .collect::<Vec<_>>();
    match provenance.source() {
        Some(source) if lost.is_empty() => page.row(source, "used"),
        Some(source) => page.row(
            source,
            format_args!("used; it lacks {}", lost.join(", and ")),
        ),
        None => page.line("  ", "None could be used."),
    }
}

fn steps(page: &mut Page, findings: &Findings) {
    page.heading("The experiment");
    let mut said = match findings.host.verdict() {
        Verdict::Unconfirmed(obstacle) => Some(obstacle.cause().to_owned()),
        _ => None,
    };
    for (step, outcome) in findings.host.report().steps() {
        let (word, reason) = describe(outcome);
        let source = findings.host.source_of(step);
        match source.filter(|&source| Some(source) != findings.host.provenance().source()) {
            Some(source) => page.line(
                &format!("  {word:9}"),
                format_args!("{step} (with {source})"),
            ),
            None => page.line(&format!("  {word:9}"), step),
        }
        // One obstacle often blocks every step.
        if let Some(why) = &reason
            && (word != "blocked" || reason != said)
        {
            page.line(&" ".repeat(13), why);
            said = reason;
        }
    }
}
