//! `--gpu`: what fork does to each kind of GPU-pinned memory. It is never evidence.

use pinfork_gpu::{AfterFork, ChildGets, Gpu, MemoryKind, PinError};
use serde_json::{Value, json};

use super::page::Page;

pub(super) enum GpuFindings {
    NoGpu(PinError),
    Examined {
        name: String,
        kinds: Vec<(MemoryKind, Result<AfterFork, PinError>)>,
    },
}

impl GpuFindings {
    pub(super) fn gather() -> Self {
        Gpu::open(0).map_or_else(Self::NoGpu, |gpu| Self::Examined {
            name: gpu.name().to_owned(),
            kinds: (MemoryKind::ALL.iter())
                .map(|&kind| (kind, gpu.examine_fork(kind)))
                .collect(),
        })
    }

    pub(super) fn text(&self, page: &mut Page) {
        let (name, kinds) = match self {
            Self::NoGpu(why) => {
                return page.heading(format_args!("GPU memory was not tried: {why}"));
            }
            Self::Examined { name, kinds } => (name, kinds),
        };
        page.heading(format_args!(
            "GPU memory across fork, on {name} (no part of the verdict)"
        ));
        for (kind, found) in kinds {
            page.line("  ", format_args!("{kind}:"));
            match found {
                Ok(found) => {
                    page.line("    ", format_args!("{} {}", outcome(found), advice(found)))
                }
                Err(why) => page.line("    ", format_args!("Not tried: {why}")),
            }
        }
    }

    pub(super) fn json(&self) -> Value {
        let (name, reason, kinds) = match self {
            Self::NoGpu(why) => (None, Some(why.to_string()), &[][..]),
            Self::Examined { name, kinds } => (Some(name), None, &kinds[..]),
        };
        let memory = kinds.iter().map(|(kind, result)| {
            let found = result.as_ref().ok();
            json!({
                "kind": kind.name(),
                "parent_and_gpu_agree": found.map(AfterFork::parent_and_gpu_agree),
                "child": found.map(|found| found.child_gets().name()),
                "advice": found.map(advice),
                "reason": result.as_ref().err().map(ToString::to_string),
            })
        });
        json!({"name": name, "reason": reason, "memory": memory.collect::<Value>()})
    }
}

fn outcome(found: &AfterFork) -> String {
    let parent = match found.parent_and_gpu_agree() {
        true => "The parent and the GPU still agree",
        false => "The parent and the GPU NO LONGER AGREE",
    };
    let child = match found.child_gets() {
        ChildGets::Snapshot => "gets a snapshot",
        ChildGets::Shared => "shares the pages",
        _ => "has none of it",
    };
    format!("{parent}, and the child {child}.")
}

fn advice(found: &AfterFork) -> &'static str {
    match (found.parent_and_gpu_agree(), found.child_gets()) {
        (false, _) => "Do not fork while it is pinned: start workers with spawn.",
        (_, ChildGets::Snapshot) => "A forked writer can save it as it is.",
        (_, ChildGets::Shared) => {
            "A forked writer would save a mix of old and new: copy it to ordinary memory before \
             the fork, or leave it alone until the child is done."
        }
        _ => {
            "A child that uses it crashes or reads zeros: copy it to ordinary memory before the fork."
        }
    }
}
