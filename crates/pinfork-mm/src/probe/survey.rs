//! Finding out which calls the kernel has, by making each on a page that nothing depends on.

use alloc::vec;
use alloc::vec::Vec;

use super::guest::{LAUNCHER, Result};
use super::linux::{EINVAL, ENOSYS, EOPNOTSUPP, EPERM};
use super::{Probe, ProbeError, Runner};
use crate::{Access, Backing, Feature, Processes, Request, Sharing, Storer};

const MARK: [u8; 4] = *b"mark";

/// The features that the kernel of `probe` lacks.
pub(super) fn lacking<R: Runner>(probe: &mut Probe<R>) -> Result<R, Vec<Feature>> {
    let page_size = probe.page_size(Backing::Base);
    let mut lacking = Vec::new();
    for &feature in Feature::ALL {
        let is_declared = || probe.runner().lacks(feature);
        let is_file = matches!(feature, Feature::SharedFiles | Feature::PrivateFiles);
        let lacks = match (feature, page_size) {
            (Feature::Fork | Feature::MemoryLimit | Feature::DeviceMappings, _) => is_declared(),
            // Without `memfd_create`, guests may still map other files. Only the embedder knows.
            // If it declares that they cannot, any refusal bears that out.
            _ if is_file && !is_declared() => false,
            // The experiment will get no further than its first step.
            (_, None) => true,
            _ if lacking.contains(&Feature::Fork) => true,
            (_, Some(page_size)) => match works(probe, feature, page_size) {
                Ok(works) => !works,
                Err(ProbeError::Call { errno, .. }) => {
                    is_file || matches!(errno, ENOSYS | EINVAL | EOPNOTSUPP | EPERM)
                }
                Err(error) => return Err(error),
            },
        };
        if lacks {
            lacking.push(feature);
        }
    }
    Ok(lacking)
}

/// Whether the call for `feature` has its effect. Small kernels often take a call and do nothing.
fn works<R: Runner>(probe: &mut Probe<R>, feature: Feature, len: usize) -> Result<R, bool> {
    let process = &mut probe.space(LAUNCHER);
    let address = probe.map(process, len, Backing::Base)?;
    let contents = &vec![0; len];
    let store = |by| Request::Store {
        address,
        bytes: &MARK,
        by,
    };
    let request = match feature {
        Feature::Protect => Request::Protect {
            address,
            len,
            access: Access::ReadOnly,
        },
        Feature::ProtectNone => Request::ProtectNone { address, len },
        Feature::Remap => Request::Remap { address, len },
        Feature::Grow => Request::Grow {
            address,
            len,
            new_len: 2 * len,
        },
        Feature::Unmap => Request::Unmap { address, len },
        Feature::Discard => Request::Discard { address, len },
        Feature::FreeLazily => Request::FreeLazily { address, len },
        // The guest's other processes never look at this page.
        Feature::DontFork => Request::DontFork { address, len },
        Feature::SharedFiles => Request::MapFile {
            contents,
            sharing: Sharing::Shared,
        },
        Feature::PrivateFiles => Request::MapFile {
            contents,
            sharing: Sharing::Private,
        },
        Feature::KernelStores => store(Storer::Kernel),
        Feature::Threads => store(Storer::Thread),
        Feature::Vfork => store(Storer::VforkChild),
        Feature::Heap => return Ok(probe.grow_heap(LAUNCHER, len)?.is_some()),
        Feature::Fork | Feature::MemoryLimit | Feature::DeviceMappings => return Ok(true),
    };
    if feature == Feature::Discard {
        probe.write(process, address, &MARK)?;
    }
    probe.request(process, request)?;
    let expected = match request {
        Request::Discard { .. } => [0; MARK.len()],
        Request::Store { .. } => MARK,
        _ => return Ok(true),
    };
    let mut found = [0; MARK.len()];
    probe.read(process, address, &mut found)?;
    Ok(found == expected)
}
