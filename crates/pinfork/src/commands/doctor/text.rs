//! The findings for a person: the verdict and the cure first, then the grounds.

use std::fmt::Display;

use pinfork_mm::Verdict;

use super::advice;
use super::findings::{Answer, Findings, NOT_COVERED, describe};
use super::rdma_core::{ASKS_SINCE, RdmaCore, TRUSTS_SINCE};
use crate::text::Escaped;

const WIDTH: usize = 80;

pub(super) fn render(findings: &Findings) -> String {
    let mut page = Page::default();
    page.line(
        "",
        format_args!("Copy-on-fork: {}", findings.host.verdict().name()),
    );
    page.line("  ", advice::summary(findings));
    match findings.host.verdict() {
        Verdict::Refuted(refutation) => page.line("  Seen: ", refutation),
        Verdict::Unconfirmed(obstacle) => page.line("  Cause: ", obstacle.cause()),
        _ => {}
    }
    page.heading("What to do next");
    for (number, step) in (1..).zip(advice::next_steps(findings)) {
        page.line(&format!("  {number}. "), step);
    }
    machine(&mut page, findings);
    sources(&mut page, findings);
    steps(&mut page, findings);
    page.heading("What no verdict covers");
    page.line("  ", NOT_COVERED);
    page.0
}

fn machine(page: &mut Page, findings: &Findings) {
    page.heading("This machine");
    page.row(
        "kernel",
        findings.kernel_release.as_deref().unwrap_or("unknown"),
    );
    let answer = match &findings.answer {
        Answer::Says(answer) => format!("COPY_ON_FORK={}", u8::from(*answer)),
        Answer::Silent(why) => format!("none, which libraries take as 0 ({why})"),
    };
    page.row("its own answer", answer);
    match &findings.run_obstacle {
        None => page.row("pinfork run", "can work here"),
        Some(why) => page.row("pinfork run", format_args!("cannot work here: {why}")),
    }
    match &findings.rdma_core {
        None => page.row("rdma-core", "not found on the library path"),
        Some(found) => rdma_core(page, found),
    }
    if findings.variables.is_empty() {
        page.row("variables", "none that bears on fork is set");
    }
    for (variable, value) in &findings.variables {
        page.row(
            "variable",
            format_args!("{}={value} ({})", variable.name, variable.meaning),
        );
    }
}

fn rdma_core(page: &mut Page, found: &RdmaCore) {
    let version = found
        .version
        .map_or("of unknown version".into(), |v| v.to_string());
    page.row(
        "rdma-core",
        format_args!("{version}, {}", found.path.display()),
    );
    for (since, what) in [
        (ASKS_SINCE, "asks the kernel"),
        (TRUSTS_SINCE, "drops MADV_DONTFORK on hearing 1"),
    ] {
        let does = found
            .is_at_least(since)
            .map_or("unknown", |does| if does { "yes" } else { "no" });
        page.row("", format_args!("{what} (from {since}): {does}"));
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
    let lost: Vec<String> = provenance.lost().iter().map(ToString::to_string).collect();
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
        page.line(&format!("  {word:9}"), step);
        // One obstacle often blocks every step.
        if let Some(why) = &reason
            && (word != "blocked" || reason != said)
        {
            page.line(&" ".repeat(13), why);
            said = reason;
        }
    }
}

#[derive(Default)]
struct Page(String);

impl Page {
    fn heading(&mut self, title: &str) {
        self.0.push('\n');
        self.line("", title);
    }

    fn row(&mut self, label: &str, text: impl Display) {
        self.line(&format!("  {label:19}"), text);
    }

    /// Adds `lead` and then `text`, escaped, and wrapped to hang under its own start.
    fn line(&mut self, lead: &str, text: impl Display) {
        self.0 += lead;
        let (mut column, mut is_quoted) = (lead.len(), false);
        let text = Escaped(text).to_string();
        // A command stays on one line, so that it can be copied.
        let words = text.split(|c| {
            is_quoted ^= c == '`';
            c == ' ' && !is_quoted
        });
        for (index, word) in words.enumerate() {
            let len = word.chars().count();
            if index > 0 && column + 1 + len > WIDTH {
                self.0 += &format!("\n{:1$}", "", lead.len());
                column = lead.len();
            } else if index > 0 {
                self.0.push(' ');
                column += 1;
            }
            self.0 += word;
            column += len;
        }
        self.0.push('\n');
    }
}
