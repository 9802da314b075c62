//! The formats of a profile and its warnings, as an outside program uses them. Leave this file unchanged.

use std::io;

use pinfork_seccomp::oci::{Handshake, Profile, ProfileError, ProfileFormat};

#[test]
fn a_merged_profile_says_what_will_not_work() -> Result<(), ProfileError> {
    let base = br#"{"defaultAction": "SCMP_ACT_ALLOW",
        "syscalls": [{"names": ["sendmsg"], "action": "SCMP_ACT_ERRNO"}]}"#;
    let merged: Profile = Profile::from_json(base)?.merge("/run/agent.sock")?;
    let warnings: Vec<String> = merged.warnings();
    assert!(warnings.iter().any(|warning| warning.contains("sendmsg")));
    assert!(Profile::allow_all().warnings().is_empty());
    Ok(())
}

/// The standard library cannot yet attach a descriptor, so this part is only compiled.
#[expect(dead_code)]
fn join(first: &Handshake, exec: &mut Handshake) -> io::Result<&'static str> {
    let format: Option<ProfileFormat> = first.profile_format();
    if let Some(format) = format.filter(|format| exec.profile_format() != Some(*format)) {
        exec.set_profile_format(format)?;
    }
    Ok(match format {
        Some(ProfileFormat::V1) => "merge it again",
        Some(ProfileFormat::V2) => "fine",
        _ => "unknown",
    })
}
