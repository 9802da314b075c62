//! One step of a scenario, as `tests/recordings/pin-scenarios/README.md` defines it.

use serde::Deserialize;

pub(crate) const PAGE: u64 = 4096;
/// Where a scenario's address 0 is, as in the recorder.
pub(crate) const BASE: u64 = 0x2000_0000_0000;
pub(crate) const FILE_PAGES: u8 = 16;

#[rustfmt::skip]
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(tag = "op", rename_all = "snake_case")]
pub(crate) enum Op {
    Map { proc: u32, addr: u64, len: u64, kind: Kind, prot: Prot, #[serde(default)] offset: u64 },
    Unmap { proc: u32, addr: u64, len: u64 },
    Protect { proc: u32, addr: u64, len: u64, prot: Prot },
    Advise { proc: u32, addr: u64, len: u64, advice: Hint },
    Remap { proc: u32, addr: u64, len: u64, to: u64, new_len: u64, #[serde(default)] keep_old: bool },
    Write { proc: u32, addr: u64, len: u64, byte: u8 },
    Read { proc: u32, addr: u64, len: u64 },
    Fork { proc: u32, child: u32 },
    Exit { proc: u32 },
    Pin { proc: u32, pin: u32, addr: u64, len: u64, access: Prot },
    Unpin { pin: u32 },
    DmaWrite { pin: u32, offset: u64, len: u64, byte: u8 },
    DmaRead { pin: u32, offset: u64, len: u64 },
    FileWrite { offset: u64, len: u64, byte: u8 },
    FileRead { offset: u64, len: u64 },
    FileResize { len: u64 },
    Limit { proc: u32, bytes: u64 },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Kind {
    Private,
    Shared,
    FilePrivate,
    FileShared,
    /// A driver's queue, which no recording has.
    Device,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Prot {
    None,
    R,
    Rw,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Hint {
    DontNeed,
    Remove,
    DontFork,
    DoFork,
    WipeOnFork,
    KeepOnFork,
    HugePage,
}

/// `ok`, an errno's name or a signal with its address; or bytes, as runs of `(byte, count)`.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(untagged)]
pub(crate) enum Outcome {
    Word(String),
    Bytes(Vec<(u8, usize)>),
}

impl Outcome {
    pub(crate) fn word(word: impl Into<String>) -> Self {
        Self::Word(word.into())
    }

    pub(crate) fn ok() -> Self {
        Self::word("ok")
    }

    pub(crate) fn bytes(bytes: &[u8]) -> Self {
        let mut runs: Vec<(u8, usize)> = Vec::new();
        let mut push = |byte, count| match runs.last_mut() {
            Some(last) if last.0 == byte => last.1 += count,
            _ => runs.push((byte, count)),
        };
        // Most blocks are uniform, and a comparison of slices is quick even in a debug build.
        for block in bytes.chunks(128) {
            if block[1..] == block[..block.len() - 1] {
                push(block[0], block.len());
            } else {
                block.iter().for_each(|&byte| push(byte, 1));
            }
        }
        Self::Bytes(runs)
    }
}

/// Something that plays scenarios. Each starts with process 0, and the file of [`FILE_PAGES`].
pub(crate) trait Player {
    fn play(&mut self, op: Op) -> Outcome;

    /// Ends the scenario, with a complaint if anything was left behind.
    fn finish(self) -> Result<(), String>;
}

/// What the file starts with.
pub(crate) fn file_contents() -> Vec<u8> {
    let pages: Vec<_> = (0..FILE_PAGES)
        .map(|page| vec![240 + page; PAGE as usize])
        .collect();
    pages.concat()
}
