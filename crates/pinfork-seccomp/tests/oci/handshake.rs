//! The handshake, as runtimes send it and as broken peers do.

use std::io::{self, IoSlice, PipeReader, PipeWriter, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;

use pinfork_seccomp::oci::{Handshake, HandshakeError, HandshakeReader};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};
use serde_json::{Value, json};

fn message() -> Value {
    json!({
        "ociVersion": "1.0.2", "fds": ["seccompFd"], "pid": 7, "metadata": "only=a",
        "state": {
            "id": "web", "status": "creating", "pid": 5, "bundle": "/b",
            "annotations": {"note": "}} \" \\", "{": "é"},
        },
    })
}

fn send(socket: &UnixStream, text: &[u8], descriptors: &[BorrowedFd<'_>]) {
    let mut space = [MaybeUninit::uninit(); 256];
    let mut control = SendAncillaryBuffer::new(&mut space);
    assert!(control.push(SendAncillaryMessage::ScmRights(descriptors)));
    let sent = sendmsg(
        socket,
        &[IoSlice::new(text)],
        &mut control,
        SendFlags::empty(),
    );
    assert_eq!(sent, Ok(text.len()));
}

/// Sends `text` with `copies` of a pipe's writing end, and hangs up.
fn deliver(text: &str, copies: usize) -> (Result<Option<Handshake>, HandshakeError>, PipeReader) {
    let ((runtime, agent), (reader, writer)) = (UnixStream::pair().unwrap(), io::pipe().unwrap());
    send(&runtime, text.as_bytes(), &vec![writer.as_fd(); copies]);
    runtime.shutdown(std::net::Shutdown::Write).unwrap();
    (HandshakeReader::new().read(&agent), reader)
}

#[test]
fn a_handshake_is_complete_at_its_last_byte_though_the_connection_stays_open() {
    let text: String = format!("{:#}", message());
    let (mut runtime, agent) = UnixStream::pair().unwrap();
    let mut reader = HandshakeReader::new();
    send(&runtime, b"\n", &[io::pipe().unwrap().0.as_fd()]);
    for byte in text.bytes() {
        assert!(reader.read(&agent).unwrap().is_none());
        runtime.write_all(&[byte]).unwrap();
    }
    let handshake: Handshake = reader.read(&agent).unwrap().unwrap();
    assert_eq!(
        (handshake.container_id(), handshake.bundle()),
        ("web", "/b")
    );
    assert_eq!((handshake.pid(), handshake.metadata()), (5, "only=a"));
    assert!(handshake.is_new_container());
}

#[test]
fn the_named_descriptor_is_the_listener_also_once_passed_on() {
    let mut message: Value = message();
    message["fds"] = json!(["pidFd", "seccompFd"]);
    message["state"]["status"] = json!("running");
    // The longest text that is accepted, in the characters that JSON writes longest.
    message["metadata"] = json!("\u{1}".repeat(16_000));
    let ((runtime, agent), (mut reader, writer)) =
        (UnixStream::pair().unwrap(), io::pipe().unwrap());
    send(
        &runtime,
        message.to_string().as_bytes(),
        &[reader.as_fd(), writer.as_fd()],
    );
    let first: Handshake = HandshakeReader::new().read(&agent).unwrap().unwrap();
    first.send(&runtime).unwrap();
    let second: Handshake = HandshakeReader::new().read(&agent).unwrap().unwrap();

    assert_eq!(
        (second.metadata(), second.is_new_container()),
        (first.metadata(), false)
    );
    PipeWriter::from(second.into_listener())
        .write_all(b"x")
        .unwrap();
    let mut heard = [0];
    reader.read_exact(&mut heard).unwrap();
    assert_eq!(&heard, b"x");
}

#[test]
fn the_metadata_says_whether_the_profile_is_current_also_once_passed_on() {
    for (whole, is_current, metadata) in [
        ("format=3", true, ""),
        ("format=3;only=a", true, "only=a"),
        ("", false, ""),
        ("only=a", false, "only=a"),
        ("format=31", false, "format=31"),
    ] {
        let mut message = message();
        message["metadata"] = json!(whole);
        let first = deliver(&message.to_string(), 1).0.unwrap().unwrap();
        let (agent, server) = UnixStream::pair().unwrap();
        first.send(&agent).unwrap();
        let second = HandshakeReader::new().read(&server).unwrap().unwrap();
        for handshake in [first, second] {
            assert_eq!(handshake.has_current_profile(), is_current, "{whole}");
            assert_eq!(handshake.metadata(), metadata);
        }
    }
}

#[test]
fn a_broken_handshake_is_an_error_and_leaves_no_descriptor() {
    let changed = |pointer: &str, value: Value| {
        let mut message: Value = message();
        *message.pointer_mut(pointer).unwrap() = value;
        message.to_string()
    };
    let whole: String = message().to_string();
    let cases = [
        ("GET / HTTP/1.1".to_owned(), 1, "not a JSON object"),
        (whole[..whole.len() - 1].to_owned(), 1, "closed before"),
        ("{}".to_owned(), 1, "missing field"),
        (whole.clone(), 0, "1 descriptors are named and 0 attached"),
        (whole.clone(), 2, "2 attached"),
        (whole.clone(), 40, "more than 8"),
        (changed("/fds", json!(["other"])), 1, "seccompFd once"),
        (
            changed("/fds", json!(["seccompFd", "seccompFd"])),
            2,
            "seccompFd once",
        ),
        (changed("/pid", json!(-1)), 1, "-1"),
        (changed("/pid", json!("x".repeat(9000))), 1, "invalid type"),
        (changed("/state/id", json!("")), 1, "the id"),
        (changed("/metadata", json!("x".repeat(20_000))), 1, "exceed"),
    ];
    for (text, copies, why) in cases {
        let (result, mut pipe) = deliver(&text, copies);
        let error: String = result.unwrap_err().to_string();
        assert!(error.contains(why) && error.len() < 300, "{error}");
        assert_eq!(pipe.read(&mut [0]).unwrap(), 0);
    }
}

#[test]
fn an_endless_handshake_stops_at_the_limit() {
    let (mut runtime, agent) = UnixStream::pair().unwrap();
    let mut reader = HandshakeReader::new();
    for _ in 0..HandshakeReader::MAX_BYTES / 4096 {
        runtime.write_all(&[b'{'; 4096]).unwrap();
        assert!(reader.read(&agent).unwrap().is_none());
    }
    runtime.write_all(b"{").unwrap();
    assert!(matches!(reader.read(&agent), Err(HandshakeError::TooLong)));
}
