//! `pinfork_seccomp::oci`, as an outside program uses it. Leave this file unchanged.

use std::io::Write;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;

use pinfork_seccomp::oci::{Handshake, HandshakeError, HandshakeReader, Profile, ProfileError};

#[test]
fn a_profile_is_read_merged_and_written() -> Result<(), ProfileError> {
    let base: Profile = Profile::from_json(Profile::allow_all().to_string().as_bytes())?;
    let mut merged: Profile = base.merge("/run/agent.sock")?;
    merged.set_listener_metadata("only=mlx5_0");
    assert_eq!(merged.listener_metadata(), "only=mlx5_0");
    assert_eq!(merged.merge("/run/agent.sock")?, merged.clone());
    assert!(merged.to_string().len() < Profile::MAX_BYTES);

    let theirs = br#"{"defaultAction": "SCMP_ACT_ALLOW",
        "syscalls": [{"names": ["mount"], "action": "SCMP_ACT_NOTIFY"}]}"#;
    let error: ProfileError = Profile::from_json(theirs)?
        .merge("/run/agent.sock")
        .unwrap_err();
    assert_eq!(error.rule_index(), Some(0));
    Ok(())
}

/// The standard library cannot yet attach a descriptor, so this part is only compiled.
fn pass_on(handshake: Handshake, server: &UnixStream) -> std::io::Result<OwnedFd> {
    let _: [&str; 3] = [
        handshake.container_id(),
        handshake.bundle(),
        handshake.metadata(),
    ];
    let _: (u32, bool) = (handshake.pid(), handshake.is_new_container());
    let _: BorrowedFd<'_> = handshake.listener();
    handshake.send(server)?;
    Ok(handshake.into_listener())
}

#[test]
fn a_handshake_is_read_in_steps() -> Result<(), Box<dyn std::error::Error>> {
    let (mut runtime, agent) = UnixStream::pair()?;
    let mut reader = HandshakeReader::new();
    runtime.write_all(b"{")?;
    assert!(reader.read(&agent)?.map(|h| pass_on(h, &runtime)).is_none());
    drop(runtime);
    let cause: &str = match reader.read(&agent).unwrap_err() {
        HandshakeError::Closed => "closed",
        HandshakeError::TooLong | HandshakeError::TooManyDescriptors => "too big",
        HandshakeError::Malformed(_) | HandshakeError::Io(_) => "broken",
        _ => "other",
    };
    assert_eq!(cause, "closed");
    const { assert!(HandshakeReader::MAX_BYTES >= 1 << 20) };
    Ok(())
}
