//! What a runtime sends to `listenerPath`: one JSON object, with the listener attached.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::{self, MaybeUninit};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::io::retry_on_intr;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};
use serde::{Deserialize, Serialize};

use super::format;

/// The specification names one descriptor, and leaves room for more.
const MAX_DESCRIPTORS: usize = 8;
/// runc takes ids that fit a file name; engines use 64 digits.
const MAX_ID_BYTES: usize = 1024;
/// For the bundle's path and the metadata. With it, [`Handshake::send`] fits a socket's buffer.
const MAX_TEXT_BYTES: usize = 16 << 10;
const LISTENER: &str = "seccompFd";

/// The runtime specification's "container process state".
#[derive(Debug, Deserialize, Serialize)]
struct Message {
    fds: Vec<String>,
    pid: u32,
    metadata: Option<String>,
    state: State,
}

#[derive(Debug, Deserialize, Serialize)]
struct State {
    id: String,
    status: Option<String>,
    pid: Option<u32>,
    bundle: Option<String>,
}

/// A runtime's message that it is starting a process in a container, with that process's listener.
///
/// Its texts are the sender's: escape them before showing them.
#[derive(Debug)]
pub struct Handshake {
    message: Message,
    listener: OwnedFd,
}

impl Handshake {
    /// The container's id, which is unique only within one of a runtime's state folders.
    pub fn container_id(&self) -> &str {
        &self.message.state.id
    }

    /// The path of the container's bundle, which tells apart containers that have the same id.
    /// For `exec`, crun gives only `.`.
    pub fn bundle(&self) -> &str {
        self.message.state.bundle.as_deref().unwrap_or_default()
    }

    /// A process in the container, by its id in the runtime's PID namespace. For `exec`, crun 1.8
    /// gives 0.
    pub fn pid(&self) -> u32 {
        let init = self.message.state.pid.filter(|&pid| pid != 0);
        init.unwrap_or(self.message.pid)
    }

    /// The profile's [`listener_metadata`](super::Profile::listener_metadata), or nothing.
    pub fn metadata(&self) -> &str {
        format::without_mark(self.message.metadata.as_deref().unwrap_or_default())
    }

    /// Whether the container is being created, rather than joined by `exec`.
    pub fn is_new_container(&self) -> bool {
        self.message.state.status.as_deref() == Some("creating")
    }

    /// Whether the container's profile says that it has the format which this crate
    /// [merges](super::Profile::merge).
    ///
    /// An earlier format traps other calls, so such a container cannot be served. Its supervisor
    /// should [step aside](crate::Supervisor::step_aside).
    pub fn has_current_profile(&self) -> bool {
        let metadata = self.message.metadata.as_deref();
        metadata.and_then(format::after_mark).is_some()
    }

    /// The descriptor that the sender called `seccompFd`. Nothing has checked that it is one.
    pub fn listener(&self) -> BorrowedFd<'_> {
        self.listener.as_fd()
    }

    /// Takes the [`listener`](Self::listener).
    pub fn into_listener(self) -> OwnedFd {
        self.listener
    }

    /// Passes it on to another [`HandshakeReader`], over a fresh stream socket. It never blocks.
    pub fn send(&self, socket: impl AsFd) -> io::Result<()> {
        let text = serde_json::to_vec(&self.message)?;
        let listener: [BorrowedFd<'_>; 1] = [self.listener.as_fd()];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(&listener));
        let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
        match sendmsg(socket, &[IoSlice::new(&text)], &mut control, flags)? {
            sent if sent == text.len() => Ok(()),
            _ => Err(io::ErrorKind::WriteZero.into()),
        }
    }
}

/// Reads one [`Handshake`] from a connection, in as many steps as it takes to arrive.
///
/// runc keeps the connection open and crun's JSON spans lines, so the message ends where its
/// outermost brace closes. The caller decides how long to wait for that.
#[derive(Debug, Default)]
pub struct HandshakeReader {
    text: Vec<u8>,
    descriptors: Vec<OwnedFd>,
    scanner: Scanner,
}

impl HandshakeReader {
    /// The longest message. It holds the container's annotations, which Kubernetes keeps to 256 KiB.
    pub const MAX_BYTES: usize = 1 << 20;

    /// A reader for a new connection.
    pub fn new() -> Self {
        Self::default()
    }

    /// Takes what has arrived on the Unix stream `socket`, without blocking.
    ///
    /// On `None`, call again when the socket is readable. After anything else the reader holds no
    /// descriptor, and the connection should be closed.
    pub fn read(&mut self, socket: impl AsFd) -> Result<Option<Handshake>, HandshakeError> {
        match self.receive(socket.as_fd()) {
            Ok(false) => Ok(None),
            Ok(true) => mem::take(self).finish().map(Some),
            Err(error) => {
                *self = Self::new();
                Err(error)
            }
        }
    }

    /// Whether the message is complete.
    fn receive(&mut self, socket: BorrowedFd<'_>) -> Result<bool, HandshakeError> {
        let mut buffer = [0_u8; 16 << 10];
        loop {
            let mut space =
                [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))];
            let mut control = RecvAncillaryBuffer::new(&mut space);
            let flags = RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC;
            let receive = || {
                recvmsg(
                    socket,
                    &mut [IoSliceMut::new(&mut buffer)],
                    &mut control,
                    flags,
                )
            };
            let received = match retry_on_intr(receive).map_err(io::Error::from) {
                Ok(received) => received,
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(false),
                Err(error) => return Err(HandshakeError::Io(error)),
            };
            for message in control.drain() {
                if let RecvAncillaryMessage::ScmRights(descriptors) = message {
                    self.descriptors.extend(descriptors);
                }
            }
            if received.flags.contains(ReturnFlags::CTRUNC)
                || self.descriptors.len() > MAX_DESCRIPTORS
            {
                return Err(HandshakeError::TooManyDescriptors);
            }
            if received.bytes == 0 {
                return Err(HandshakeError::Closed);
            }
            for &byte in buffer.iter().take(received.bytes) {
                if self.text.len() == Self::MAX_BYTES {
                    return Err(HandshakeError::TooLong);
                }
                self.text.push(byte);
                if self.scanner.ends_with(byte)? {
                    return Ok(true);
                }
            }
        }
    }

    fn finish(mut self) -> Result<Handshake, HandshakeError> {
        let malformed = |why: String| Err(HandshakeError::Malformed(why));
        let mut message: Message = match serde_json::from_slice(&self.text) {
            Ok(message) => message,
            // serde quotes the offending value, which can be as long as the message.
            Err(error) => return malformed(error.to_string().chars().take(200).collect()),
        };
        let State {
            id, status, bundle, ..
        } = &message.state;
        if id.is_empty() || id.len() > MAX_ID_BYTES {
            return malformed(format!("the id must have 1 to {MAX_ID_BYTES} bytes"));
        }
        let texts = [status, bundle, &message.metadata].into_iter().flatten();
        if texts.map(String::len).sum::<usize>() > MAX_TEXT_BYTES {
            return malformed(format!("bundle and metadata exceed {MAX_TEXT_BYTES} bytes"));
        }
        let (named, attached) = (message.fds.len(), self.descriptors.len());
        if named != attached {
            return malformed(format!(
                "{named} descriptors are named and {attached} attached"
            ));
        }
        let mut listeners = (0..)
            .zip(&message.fds)
            .filter(|(_, name)| *name == LISTENER);
        let (Some((index, _)), None) = (listeners.next(), listeners.next()) else {
            return malformed(format!("fds must name {LISTENER} once"));
        };
        let listener = self.descriptors.swap_remove(index);
        message.fds = vec![LISTENER.into()];
        Ok(Handshake { message, listener })
    }
}

/// Finds the end of a JSON object in one pass, so that a slow sender costs no more than a fast one.
#[derive(Debug, Default)]
struct Scanner {
    depth: usize,
    in_string: bool,
    escaped: bool,
}

impl Scanner {
    fn ends_with(&mut self, byte: u8) -> Result<bool, HandshakeError> {
        match byte {
            _ if self.escaped => self.escaped = false,
            b'\\' if self.in_string => self.escaped = true,
            b'"' if self.depth > 0 => self.in_string = !self.in_string,
            _ if self.in_string => {}
            b'{' => self.depth += 1,
            b'}' if self.depth > 0 => {
                self.depth -= 1;
                return Ok(self.depth == 0);
            }
            _ if self.depth > 0 || byte.is_ascii_whitespace() => {}
            _ => return Err(HandshakeError::Malformed("it is not a JSON object".into())),
        }
        Ok(false)
    }
}

/// Why a connection brought no [`Handshake`].
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum HandshakeError {
    /// The peer hung up first.
    #[error("the connection closed before the handshake was complete")]
    Closed,
    /// It passed [`HandshakeReader::MAX_BYTES`].
    #[error("the handshake is longer than 1 MiB")]
    TooLong,
    /// It came with more than 8 descriptors, or with more than this process may still open.
    #[error("the handshake has more than 8 descriptors, or this process has no room for them")]
    TooManyDescriptors,
    /// It is not what the OCI runtime specification describes.
    #[error("the handshake is malformed: {0}")]
    Malformed(String),
    /// The socket failed.
    #[error("cannot read the handshake: {0}")]
    Io(io::Error),
}
