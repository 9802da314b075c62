//! The experiment on the host kernel, and the rules for the steps that a host cannot try.

use std::fs;
use std::sync::Arc;

use super::subject::{Error, Host, Patience};
use super::sys::mapping::Mapping;
use super::{HostPin, PinError, PinErrorKind, PinSources, Property, Provenance, Span, sys};
use crate::experiment::trial::Stop;
use crate::{Access, Backing, Obstacle, Outcome, Report, Verdict};

/// The first Linux that copies every kind of pinned page at fork. 5.9 left out hugetlb.
const COMPLETE_SINCE: (u32, u32) = (5, 12);

/// What the experiment found on the host, and with which pins.
#[derive(Clone, Debug)]
#[must_use]
pub struct HostReport {
    report: Report,
    provenance: Provenance,
}

impl HostReport {
    /// The conclusion.
    pub fn verdict(&self) -> &Verdict {
        self.report.verdict()
    }

    /// How each step went.
    pub fn report(&self) -> &Report {
        &self.report
    }

    /// The pin source that was used, and those that were passed over.
    pub fn provenance(&self) -> &Provenance {
        &self.provenance
    }
}

/// Runs the experiment on the kernel that runs this process, with real pins across real forks.
pub fn confirm(sources: &PinSources) -> HostReport {
    let mut patience = Patience::new();
    let sources = sources.clone().require(Property::HoldsFrames);
    // It lives to the end, which keeps the source open from one step to the next.
    let control = match control_pin(&sources, &mut patience) {
        Ok(control) => control,
        Err(found) => {
            let (obstacle, provenance) = *found;
            let report = Report::judge(true, |_| Outcome::Blocked(obstacle.clone()));
            return HostReport { report, provenance };
        }
    };
    let provenance = control.provenance().clone();
    let mut host = Host {
        sources: sources.clone().only(provenance.source()).unwrap_or(sources),
        huge_page_size: huge_page_size(),
        patience,
    };
    let report = Report::judge(true, |step| {
        if step.access() == Access::ReadOnly && provenance.lost().contains(&Property::ReadOnly) {
            return untried("the pin source cannot pin read-only");
        }
        match step.run(&mut host) {
            Ok(()) => Outcome::Passed,
            Err(Stop::Refuted(refutation)) => Outcome::Refuted(refutation),
            Err(stop) if step.backing() != Backing::Base => untried(&stop.to_string()),
            Err(stop) => Outcome::Blocked(Obstacle::new(
                format!("in step {}, {stop}", step.name()),
                match &stop {
                    Stop::Failed(_, Error::Pin(error)) => advice(error),
                    _ => "look for a limit on processes or memory".to_owned(),
                },
            )),
        }
    });
    HostReport { report, provenance }
}

fn control_pin(
    sources: &PinSources,
    patience: &mut Patience,
) -> Result<HostPin, Box<(Obstacle, Provenance)>> {
    let page = sys::page_size();
    let fail = |error: std::io::Error| {
        Box::new((Obstacle::new(error.to_string(), ""), Provenance::default()))
    };
    let mapping = Arc::new(Mapping::private(page).map_err(fail)?);
    let span = Span::new(mapping.clone(), 0..page).map_err(fail)?;
    span.store(0, &vec![1; page]).map_err(fail)?;
    let mut pin =
        (patience.pin(sources, &span, Access::ReadWrite)).map_err(|(error, provenance)| {
            Box::new((Obstacle::new(error.to_string(), advice(&error)), provenance))
        })?;
    let mut found = vec![0; page];
    mapping.replace_pages().map_err(fail)?;
    pin.read(0, &mut found).map_err(fail)?;
    if found != vec![1; page] {
        return Err(fail(std::io::Error::other(
            "the pin source follows addresses",
        )));
    }
    Ok(pin)
}

fn untried(why: &str) -> Outcome {
    let release = sys::kernel_release();
    let mut numbers = release
        .split(|c: char| !c.is_ascii_digit())
        .map(|n| n.parse().unwrap_or(0));
    if (numbers.next().unwrap_or(0), numbers.next().unwrap_or(0)) >= COMPLETE_SINCE {
        Outcome::Skipped(format!("{why}; Linux 5.12 and later need no trial of it"))
    } else {
        Outcome::Blocked(Obstacle::new(why, "use Linux 5.12 or later"))
    }
}

fn advice(error: &PinError) -> String {
    match error.kind() {
        PinErrorKind::Failed => "raise `ulimit -l`",
        _ => "allow io_uring, or give this process an RDMA device",
    }
    .to_owned()
}

fn huge_page_size() -> Option<usize> {
    let size = fs::read_to_string("/sys/kernel/mm/transparent_hugepage/hpage_pmd_size");
    size.ok()?.trim().parse().ok()
}
