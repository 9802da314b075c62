//! What a guest should see, page by page. There are no extents and no copy-on-write: a fork
//! copies every private page at once, so a pin cannot be left behind.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::rc::Rc;

use super::op::{Hint, Kind, Op, Outcome, PAGE, Player, Prot, file_contents};

type Frame = Rc<RefCell<Vec<u8>>>;
type Step<T = ()> = Result<T, String>;

fn frame(bytes: Vec<u8>) -> Frame {
    Rc::new(RefCell::new(bytes))
}

fn zeros() -> Frame {
    frame(vec![0; PAGE as usize])
}

fn require(condition: bool, errno: &str) -> Step {
    if condition { Ok(()) } else { Err(errno.into()) }
}

fn pages(addr: u64, len: u64) -> Range<u64> {
    addr / PAGE..(addr + len).div_ceil(PAGE)
}

/// Reads `len` bytes from `start`, or overwrites them with `byte`, in the frames that `find` gives.
fn transfer(
    start: u64,
    len: u64,
    byte: Option<u8>,
    mut find: impl FnMut(u64) -> Step<Frame>,
) -> Step<Outcome> {
    let mut read = Vec::new();
    for page in pages(start, len).filter(|_| len > 0) {
        let (from, to) = (start.max(page * PAGE), (start + len).min((page + 1) * PAGE));
        let frame = find(from)?;
        let part = (from % PAGE) as usize..(to - page * PAGE) as usize;
        match byte {
            Some(byte) => frame.borrow_mut()[part.clone()].copy_from_slice(&vec![byte; part.len()]),
            None => read.extend_from_slice(&frame.borrow()[part]),
        }
    }
    Ok(byte.map_or_else(|| Outcome::bytes(&read), |_| Outcome::ok()))
}

#[derive(Default)]
struct File {
    len: u64,
    frames: BTreeMap<u64, Frame>,
}

impl File {
    fn frame(&mut self, page: u64) -> Frame {
        self.frames.entry(page).or_insert_with(zeros).clone()
    }
}

#[derive(Clone, Copy, PartialEq)]
struct Flags {
    prot: Prot,
    shared: bool,
    /// An index into the files, and a page of that file.
    file: Option<(usize, u64)>,
    dont_fork: bool,
    wipe: bool,
    huge: bool,
    device: bool,
}

impl Flags {
    /// The flags `pages` further on in the same mapping.
    fn ahead(self, pages: u64) -> Self {
        Self {
            file: self.file.map(|(file, page)| (file, page + pages)),
            ..self
        }
    }
}

#[derive(Default)]
struct Process {
    mapped: BTreeMap<u64, Flags>,
    private: BTreeMap<u64, Frame>,
    limit: Option<u64>,
    charged: Rc<Cell<u64>>,
}

impl Process {
    fn vacate(&mut self, pages: Range<u64>) {
        for page in pages {
            self.mapped.remove(&page);
            self.private.remove(&page);
        }
    }

    fn occupy(&mut self, pages: Range<u64>, first: Flags) {
        self.mapped.extend(
            pages
                .zip(0..)
                .map(|(page, index)| (page, first.ahead(index))),
        );
    }

    /// The frame behind `addr`, made private first if `own`.
    fn frame(&mut self, files: &mut [File], addr: u64, needs: Prot, own: bool) -> Step<Frame> {
        let page = addr / PAGE;
        let flags = self.mapped.get(&page).filter(|flags| flags.prot >= needs);
        let flags = flags.ok_or(format!("SIGSEGV@{addr}"))?;
        if let Some(frame) = self.private.get(&page) {
            return Ok(frame.clone());
        }
        let source = match flags.file {
            Some((file, page)) if page * PAGE >= files[file].len => {
                return Err(format!("SIGBUS@{addr}"));
            }
            Some((file, page)) => files[file].frame(page),
            None => zeros(),
        };
        if flags.shared || !own {
            return Ok(source);
        }
        Ok(self
            .private
            .entry(page)
            .or_insert(frame(source.borrow().clone()))
            .clone())
    }

    fn advise(&mut self, files: &mut [File], pages: Range<u64>, hint: Hint) -> Step {
        let mut whole = true;
        for page in pages {
            let Some(flags) = self.mapped.get_mut(&page) else {
                whole = false;
                continue;
            };
            match hint {
                Hint::DontNeed if flags.device => return Err("EINVAL".into()),
                Hint::Remove if flags.device => return Err("ENODEV".into()),
                Hint::DontNeed => drop(self.private.remove(&page)),
                Hint::Remove => {
                    let (file, page) = flags.file.ok_or("EINVAL")?;
                    require(flags.shared, "EACCES")?;
                    files[file].frames.remove(&page);
                }
                Hint::WipeOnFork if flags.file.is_some() => return Err("EINVAL".into()),
                Hint::WipeOnFork | Hint::KeepOnFork => flags.wipe = hint == Hint::WipeOnFork,
                Hint::DontFork | Hint::DoFork => flags.dont_fork = hint == Hint::DontFork,
                Hint::HugePage => flags.huge = true,
            }
        }
        require(whole, "ENOMEM")
    }

    fn remap(&mut self, mut old: Range<u64>, new: Range<u64>, keep_old: bool) -> Step {
        let (moves, new_len) = (new.start != old.start, new.end - new.start);
        if moves {
            require(old.end <= new.start || new.end <= old.start, "EINVAL")?;
            self.vacate(new.clone());
        }
        let kept_end = old.end.min(old.start + new_len);
        self.vacate(kept_end..old.end);
        old.end = kept_end;
        if old == new {
            return Ok(());
        }
        let first = *self.mapped.get(&old.start).ok_or("EFAULT")?;
        require(first.shared || !old.is_empty(), "EINVAL")?;
        require(!(first.device && keep_old && moves), "EINVAL")?;
        require(!first.device || new_len == old.end - old.start, "EFAULT")?;
        let continues = |page| self.mapped.get(&page) == Some(&first.ahead(page - old.start));
        require(old.clone().all(continues), "EFAULT")?;
        if !moves {
            require(
                self.mapped.range(old.end..new.end).next().is_none(),
                "ENOMEM",
            )?;
        } else {
            for (from, to) in old.clone().zip(new.clone()) {
                let moved = self.private.remove(&from);
                self.private.extend(moved.map(|frame| (to, frame)));
            }
            if !keep_old {
                self.vacate(old);
            }
        }
        self.occupy(new, first);
        Ok(())
    }

    fn fork(&self) -> Self {
        let mut child = Self {
            limit: self.limit,
            ..Self::default()
        };
        for (&page, &flags) in self.mapped.iter().filter(|(_, flags)| !flags.dont_fork) {
            child.mapped.insert(page, flags);
            let inherited = self.private.get(&page).filter(|_| !flags.wipe);
            child
                .private
                .extend(inherited.map(|source| (page, frame(source.borrow().clone()))));
        }
        child
    }
}

struct Pin {
    frames: Vec<Frame>,
    start: u64,
    len: u64,
    writable: bool,
    charged: Rc<Cell<u64>>,
}

impl Pin {
    fn transfer(&self, offset: u64, len: u64, byte: Option<u8>) -> Step<Outcome> {
        require(offset + len <= self.len, "EFAULT")?;
        require(self.writable || byte.is_none(), "EACCES")?;
        transfer(self.start + offset, len, byte, |at| {
            Ok(self.frames[(at / PAGE) as usize].clone())
        })
    }
}

impl Drop for Pin {
    fn drop(&mut self) {
        self.charged
            .update(|pages| pages - self.frames.len() as u64);
    }
}

pub(crate) struct Model {
    processes: BTreeMap<u32, Process>,
    pins: BTreeMap<u32, Pin>,
    /// The scenario's file, and then one for each shared anonymous mapping.
    files: Vec<File>,
}

impl Model {
    pub(crate) fn new() -> Self {
        let contents = file_contents();
        let frames = (0..).zip(
            contents
                .chunks(PAGE as usize)
                .map(|page| frame(page.to_vec())),
        );
        Self {
            processes: BTreeMap::from([(0, Process::default())]),
            pins: BTreeMap::new(),
            files: vec![File {
                len: contents.len() as u64,
                frames: frames.collect(),
            }],
        }
    }

    /// Each process, with the bytes charged to it.
    pub(crate) fn processes(&self) -> Vec<(u32, u64)> {
        self.processes
            .iter()
            .map(|(&id, process)| (id, process.charged.get() * PAGE))
            .collect()
    }

    /// Each pin, with its length.
    pub(crate) fn pins(&self) -> Vec<(u32, u64)> {
        self.pins.iter().map(|(&id, pin)| (id, pin.len)).collect()
    }

    pub(crate) fn mapped_pages(&self, proc: u32) -> Vec<u64> {
        self.processes[&proc].mapped.keys().copied().collect()
    }

    /// How many device mappings still have a page in some process.
    pub(crate) fn live_queues(&self) -> usize {
        let flags = self
            .processes
            .values()
            .flat_map(|process| process.mapped.values());
        let files = flags
            .filter(|flags| flags.device)
            .filter_map(|flags| flags.file);
        files.map(|(file, _)| file).collect::<BTreeSet<_>>().len()
    }

    pub(crate) fn pinned_bytes(&self) -> u64 {
        let frames = self.pins.values().flat_map(|pin| &pin.frames);
        frames.map(Rc::as_ptr).collect::<BTreeSet<_>>().len() as u64 * PAGE
    }

    fn resize_file(&mut self, len: u64) {
        let (file, kept) = (&mut self.files[0], len.div_ceil(PAGE));
        if len <= file.len {
            transfer(len, kept * PAGE - len, Some(0), |at| {
                Ok(file.frame(at / PAGE))
            })
            .unwrap();
            file.frames.retain(|&page, _| page < kept);
            for Process {
                mapped, private, ..
            } in self.processes.values_mut()
            {
                private.retain(
                    |page, _| !matches!(mapped[page].file, Some((0, page)) if page >= kept),
                );
            }
        }
        file.len = len;
    }

    fn try_play(&mut self, op: Op) -> Step<Outcome> {
        let Self {
            processes,
            pins,
            files,
        } = self;
        let aligned = |addr: u64| require(addr.is_multiple_of(PAGE), "EINVAL");
        fn find<T>(map: &mut BTreeMap<u32, T>, id: u32) -> Step<&mut T> {
            map.get_mut(&id).ok_or(format!("there is no {id}"))
        }
        match op {
            Op::Map {
                proc,
                addr,
                len,
                kind,
                prot,
                offset,
            } => {
                aligned(addr | offset).and(require(len > 0, "EINVAL"))?;
                let file = match kind {
                    Kind::Private => None,
                    Kind::Shared | Kind::Device => {
                        files.push(File {
                            len: len.next_multiple_of(PAGE),
                            ..File::default()
                        });
                        Some((files.len() - 1, 0))
                    }
                    Kind::FilePrivate | Kind::FileShared => Some((0, offset / PAGE)),
                };
                let shared = matches!(kind, Kind::Shared | Kind::FileShared | Kind::Device);
                let flags = Flags {
                    prot,
                    shared,
                    file,
                    dont_fork: false,
                    wipe: false,
                    huge: false,
                    device: kind == Kind::Device,
                };
                find(processes, proc)?.vacate(pages(addr, len));
                find(processes, proc)?.occupy(pages(addr, len), flags);
            }
            Op::Unmap { proc, addr, len } => {
                aligned(addr).and(require(len > 0, "EINVAL"))?;
                find(processes, proc)?.vacate(pages(addr, len));
            }
            Op::Protect {
                proc,
                addr,
                len,
                prot,
            } => {
                aligned(addr)?;
                for page in pages(addr, len) {
                    find(processes, proc)?
                        .mapped
                        .get_mut(&page)
                        .ok_or("ENOMEM")?
                        .prot = prot;
                }
            }
            Op::Advise {
                proc,
                addr,
                len,
                advice,
            } => {
                aligned(addr)?;
                find(processes, proc)?.advise(files, pages(addr, len), advice)?;
            }
            Op::Remap {
                proc,
                addr,
                len,
                to,
                new_len,
                keep_old,
            } => {
                let process = find(processes, proc)?;
                require(!keep_old || to == addr || len == new_len, "EINVAL")?;
                aligned(addr).and(require(new_len > 0, "EINVAL"))?;
                require(process.mapped.contains_key(&(addr / PAGE)), "EFAULT")?;
                aligned(to)?;
                process.remap(pages(addr, len), pages(to, new_len), keep_old)?;
            }
            Op::Write {
                proc,
                addr,
                len,
                byte,
            } => {
                let process = find(processes, proc)?;
                transfer(addr, len, Some(byte), |at| {
                    process.frame(files, at, Prot::Rw, true)
                })?;
            }
            Op::Read { proc, addr, len } => {
                let process = find(processes, proc)?;
                return transfer(addr, len, None, |at| {
                    process.frame(files, at, Prot::R, false)
                });
            }
            Op::Fork { proc, child } => {
                let forked = find(processes, proc)?.fork();
                processes.insert(child, forked);
            }
            Op::Exit { proc } => drop(processes.remove(&proc)),
            Op::Pin {
                proc,
                pin,
                addr,
                len,
                access,
            } => {
                let process = find(processes, proc)?;
                require(process.limit != Some(0), "EPERM")?;
                require(!pages(addr, len).is_empty(), "EINVAL")?;
                let total = process.charged.get() + pages(addr, len).count() as u64;
                require(
                    process.limit.is_none_or(|limit| total * PAGE <= limit),
                    "ENOMEM",
                )?;
                let frames = pages(addr, len).map(|page| {
                    require(
                        process.mapped.get(&page).is_none_or(|flags| !flags.device),
                        "",
                    )?;
                    process.frame(files, page * PAGE, access, true)
                });
                let frames = frames.collect::<Step<_>>().map_err(|_| "EFAULT")?;
                process.charged.set(total);
                let (writable, charged) = (access == Prot::Rw, process.charged.clone());
                pins.insert(
                    pin,
                    Pin {
                        frames,
                        start: addr % PAGE,
                        len,
                        writable,
                        charged,
                    },
                );
            }
            Op::Unpin { pin } => drop(pins.remove(&pin)),
            Op::DmaWrite {
                pin,
                offset,
                len,
                byte,
            } => return find(pins, pin)?.transfer(offset, len, Some(byte)),
            Op::DmaRead { pin, offset, len } => {
                return find(pins, pin)?.transfer(offset, len, None);
            }
            Op::FileWrite { len: 0, .. } => {}
            Op::FileWrite { offset, len, byte } => {
                files[0].len = files[0].len.max(offset + len);
                transfer(offset, len, Some(byte), |at| Ok(files[0].frame(at / PAGE)))?;
            }
            Op::FileRead { offset, len } => {
                let len = len.min(files[0].len.saturating_sub(offset));
                return transfer(offset, len, None, |at| Ok(files[0].frame(at / PAGE)));
            }
            Op::FileResize { len } => self.resize_file(len),
            Op::Limit { proc, bytes } => {
                let process = find(processes, proc)?;
                require(process.limit.is_none_or(|limit| bytes <= limit), "EPERM")?;
                process.limit = Some(bytes);
            }
        }
        Ok(Outcome::ok())
    }
}

impl Player for Model {
    fn play(&mut self, op: Op) -> Outcome {
        self.try_play(op).unwrap_or_else(Outcome::Word)
    }

    fn finish(self) -> Result<(), String> {
        Ok(())
    }
}
