//! Any bytes as a handshake. The result does not depend on how they are cut up, agrees with a plain
//! JSON parser, survives being passed on, and no descriptor outlives it.
#![no_main]

use std::io::{self, IoSlice, Read};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;

use libfuzzer_sys::fuzz_target;
use pinfork_seccomp::oci::{Handshake, HandshakeReader};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};
use serde_json::Value;

type Facts = (String, String, String, u32, bool);

fn facts(h: &Handshake) -> Facts {
    let [id, bundle, metadata] = [h.container_id(), h.bundle(), h.metadata()].map(String::from);
    (id, bundle, metadata, h.pid(), h.is_new_container())
}

fn deliver(text: &[u8], step: usize, mut descriptors: &[BorrowedFd<'_>]) -> Option<Handshake> {
    let (runtime, agent) = UnixStream::pair().unwrap();
    let mut reader = HandshakeReader::new();
    for piece in text.chunks(step) {
        let mut space = [MaybeUninit::uninit(); 128];
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(std::mem::take(
            &mut descriptors,
        )));
        sendmsg(
            &runtime,
            &[IoSlice::new(piece)],
            &mut control,
            SendFlags::empty(),
        )
        .unwrap();
        match reader.read(&agent) {
            Ok(None) => {}
            result => return result.ok().flatten(),
        }
    }
    None
}

fuzz_target!(|data: &[u8]| {
    let [count, step, text @ ..] = data else {
        return;
    };
    let (mut watcher, sent) = UnixStream::pair().unwrap();
    let descriptors: Vec<BorrowedFd<'_>> = vec![sent.as_fd(); usize::from(count % 12)];
    let whole: Option<Handshake> = deliver(text, 64 << 10, &descriptors);
    let in_pieces: Option<Handshake> = deliver(text, usize::from(*step) + 1, &descriptors);
    assert_eq!(whole.as_ref().map(facts), in_pieces.as_ref().map(facts));

    if let Some(handshake) = &whole {
        // The reader skips annotations unparsed, so it also takes what this parser finds too deep.
        if let Some(Ok(json)) = serde_json::Deserializer::from_slice(text)
            .into_iter::<Value>()
            .next()
        {
            assert_eq!(json["state"]["id"], handshake.container_id());
            assert_eq!(
                json["metadata"].as_str().unwrap_or(""),
                handshake.metadata()
            );
            assert_eq!(json["fds"].as_array().unwrap().len(), descriptors.len());
        }
        let (agent, server) = UnixStream::pair().unwrap();
        handshake.send(&agent).unwrap();
        let passed_on: Handshake = HandshakeReader::new().read(&server).unwrap().unwrap();
        assert_eq!(facts(&passed_on), facts(handshake));
    }

    drop((whole, in_pieces));
    drop(sent);
    watcher.set_nonblocking(true).unwrap();
    let end: io::Result<usize> = watcher.read(&mut [0]);
    assert_eq!(end.ok(), Some(0), "a descriptor leaked");
});
