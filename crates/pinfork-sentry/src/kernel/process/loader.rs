//! Mapping a program, its dynamic loader if it has one, and its first stack.

use std::ffi::{CStr, OsStr, OsString};
use std::fmt;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::sync::Arc;

use elf::abi::{EI_NIDENT, EM_X86_64, ET_DYN, ET_EXEC, PF_R, PF_W, PF_X, PT_INTERP, PT_LOAD};
use elf::endian::LittleEndian;
use elf::file::{Class, FileHeader, parse_ident};
use elf::segment::{ProgramHeader, SegmentTable};
use pinfork_mm::manager::{Address, Mapping, PAGE_SIZE, Placement, Protection};
use rustix::process::{getegid, geteuid};
use rustix::rand::{GetRandomFlags, getrandom};
use zerocopy::IntoBytes;

use super::limits::Limits;
use crate::kernel::abi::size;
use crate::kernel::errno::{Errno, Result, require};
use crate::kernel::file::OpenFile;
use crate::kernel::fs::View;
use crate::kernel::memory::{MapRequest, Memory};
use crate::kernel::sys;
use crate::stub::Registers;

/// Where a position-independent program goes, as on Linux without randomisation.
const PROGRAM_BIAS: u64 = 0x5555_5555_4000;
/// Where its loader goes: above the heap, and far below where other mappings start.
const LOADER_BIAS: u64 = 0x6000_0000_0000;
/// What Linux reads of a file to tell its format, which bounds a `#!` line.
const HEAD_LEN: usize = 256;
/// How many scripts can be one another's interpreter, as on Linux.
const MAX_SCRIPT_DEPTH: usize = 5;
const PROGRAM_HEADER_LEN: u16 = 56;
/// The first stack does not grow. It has its limit's size, within these bounds.
const STACK_LENS: (u64, u64) = (8 << 20, 1 << 30);
/// Nothing is mapped by chance in so much below it, as on Linux.
const STACK_GUARD_LEN: u64 = 1 << 20;
const AT_MINSIGSTKSZ: u64 = 51;

pub(super) struct Invocation {
    pub(super) path: PathBuf,
    pub(super) arguments: Vec<OsString>,
    pub(super) environment: Vec<OsString>,
}

/// What an address space runs, for `/proc`.
pub(in crate::kernel) struct Program {
    pub(in crate::kernel) file: Arc<OpenFile>,
    pub(in crate::kernel) arguments: Vec<OsString>,
    pub(in crate::kernel) environment: Vec<OsString>,
    pub(in crate::kernel) auxiliary: Vec<[u64; 2]>,
    /// The first stack pointer.
    pub(in crate::kernel) stack: u64,
}

/// Why a program cannot run: an errno for a guest, and the cause for a person.
#[derive(Debug)]
pub(crate) struct LoadError {
    pub(crate) errno: Errno,
    cause: String,
}

impl LoadError {
    fn bad_format(cause: &str) -> Self {
        Self {
            errno: Errno::ENOEXEC,
            cause: cause.into(),
        }
    }

    fn within(self, context: fmt::Arguments<'_>) -> Self {
        Self {
            cause: format!("{context}: {}", self.cause),
            ..self
        }
    }
}

impl From<Errno> for LoadError {
    fn from(errno: Errno) -> Self {
        Self {
            errno,
            cause: errno.to_string(),
        }
    }
}

impl fmt::Display for LoadError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.cause)
    }
}

impl std::error::Error for LoadError {}

type Loaded<T> = std::result::Result<T, LoadError>;

/// An ELF file's headers.
struct Elf {
    file: Arc<OpenFile>,
    header: FileHeader<LittleEndian>,
    segments: Vec<ProgramHeader>,
}

/// Makes an address space that is ready to run `file`, and the registers to start it with.
pub(super) fn load(
    view: &View<'_>,
    file: Arc<OpenFile>,
    mut invocation: Invocation,
    limits: &Limits,
) -> Loaded<(Memory, Registers)> {
    let program = Elf::parse(follow_scripts(view, file, &mut invocation)?)?;
    let memory = Memory::new(view.kernel)?;
    memory
        .space()
        .set_memlock_limit(limits.memlock())
        .map_err(Errno::from)?;
    let stack_len = limits
        .soft(libc::RLIMIT_STACK)
        .clamp(STACK_LENS.0, STACK_LENS.1);
    let mut stack = Stack::map(&memory, stack_len)?;

    let (bias, end) = program.map(view, &memory, PROGRAM_BIAS)?;
    memory.start_heap(end);
    let mut entry = bias.wrapping_add(program.header.e_entry);
    let mut auxiliary = vec![
        [libc::AT_PHDR, bias.wrapping_add(program.headers_address())],
        [libc::AT_PHENT, program.header.e_phentsize.into()],
        [libc::AT_PHNUM, program.header.e_phnum.into()],
        [libc::AT_ENTRY, entry],
    ];
    if let Some(path) = program.loader()? {
        let load_loader = || {
            let loader = Elf::parse(open_interpreter(view, &path)?)?;
            let (bias, _) = loader.map(view, &memory, LOADER_BIAS)?;
            Ok((bias, loader.header.e_entry))
        };
        let (base, offset) = load_loader().map_err(|error: LoadError| {
            if view.kernel.settings.shares_host {
                error.within(format_args!("cannot load its loader {path:?}"))
            } else {
                LoadError::bad_format(
                    "it is dynamically linked; link it with -static, or pass --share-host",
                )
            }
        })?;
        entry = base.wrapping_add(offset);
        auxiliary.push([libc::AT_BASE, base]);
    }
    stack.fill(&invocation, &mut auxiliary)?;

    let registers = Registers {
        rip: entry,
        rsp: stack.top,
        orig_rax: u64::MAX,
        ..memory.stub.initial_registers()
    };
    memory.set_program(Program {
        file: program.file,
        arguments: invocation.arguments,
        environment: invocation.environment,
        auxiliary,
        stack: registers.rsp,
    });
    Ok((memory, registers))
}

fn open_interpreter(view: &View<'_>, path: &std::path::Path) -> Loaded<Arc<OpenFile>> {
    let found = view.resolve(&view.working_folder, path, true)?;
    if found.node()?.status()?.kind() != libc::S_IFREG {
        return Err(LoadError {
            errno: Errno::EACCES,
            cause: "it is no regular file".into(),
        });
    }
    Ok(view.open_executable(&found)?)
}

fn read_at(file: &OpenFile, offset: u64, len: usize) -> Result<Vec<u8>> {
    let mut bytes = vec![0; len];
    let len = file.file.read(&mut bytes, Some(offset))?;
    bytes.truncate(len);
    Ok(bytes)
}

/// Returns the first interpreter that is no script, and puts the scripts among its arguments.
fn follow_scripts(
    view: &View<'_>,
    mut file: Arc<OpenFile>,
    invocation: &mut Invocation,
) -> Loaded<Arc<OpenFile>> {
    let mut path = invocation.path.clone();
    for _ in 0..=MAX_SCRIPT_DEPTH {
        let head = read_at(&file, 0, HEAD_LEN)?;
        let Some(rest) = head.strip_prefix(b"#!") else {
            return Ok(file);
        };
        let line = rest
            .split(|byte| b"\n\0".contains(byte))
            .next()
            .unwrap_or_default();
        let words = line.trim_ascii().splitn(2, |byte| b" \t".contains(byte));
        let mut words: Vec<OsString> = words
            .map(|word| OsStr::from_bytes(word.trim_ascii()).into())
            .collect();
        let interpreter = words.first().filter(|name| !name.is_empty());
        let interpreter =
            PathBuf::from(interpreter.ok_or(LoadError::bad_format("its #! names no interpreter"))?);
        file = open_interpreter(view, &interpreter).map_err(|error| {
            error.within(format_args!("cannot load its interpreter {interpreter:?}"))
        })?;
        words.push(path.into());
        invocation
            .arguments
            .splice(..invocation.arguments.len().min(1), words);
        path = interpreter;
    }
    Err(Errno::ELOOP.into())
}

impl Elf {
    fn parse(file: Arc<OpenFile>) -> Loaded<Self> {
        let head = read_at(&file, 0, HEAD_LEN)?;
        let header = head.split_at_checked(EI_NIDENT).and_then(|(ident, tail)| {
            FileHeader::parse_tail(parse_ident::<LittleEndian>(ident).ok()?, tail).ok()
        });
        let header = header.ok_or(LoadError::bad_format("it is no ELF program"))?;
        if header.class != Class::ELF64
            || header.e_machine != EM_X86_64
            || ![ET_EXEC, ET_DYN].contains(&header.e_type)
            || header.e_phentsize != PROGRAM_HEADER_LEN
        {
            return Err(LoadError::bad_format("it is no x86-64 program"));
        }
        let len = usize::from(header.e_phnum) * usize::from(PROGRAM_HEADER_LEN);
        let table = read_at(&file, header.e_phoff, len)
            .ok()
            .filter(|table| table.len() == len);
        let table = table.ok_or(LoadError::bad_format("its headers are past its end"))?;
        let segments = SegmentTable::new(LittleEndian, Class::ELF64, &table)
            .iter()
            .collect();
        Ok(Self {
            file,
            header,
            segments,
        })
    }

    fn loaded_segments(&self) -> impl Iterator<Item = &ProgramHeader> {
        (self.segments.iter()).filter(|segment| segment.p_type == PT_LOAD && segment.p_memsz > 0)
    }

    /// Where its program headers are, before its bias.
    fn headers_address(&self) -> u64 {
        let first = self.loaded_segments().next();
        let base = first.map_or(0, |segment| segment.p_vaddr.wrapping_sub(segment.p_offset));
        base.wrapping_add(self.header.e_phoff)
    }

    fn loader(&self) -> Loaded<Option<PathBuf>> {
        let Some(segment) = self
            .segments
            .iter()
            .find(|segment| segment.p_type == PT_INTERP)
        else {
            return Ok(None);
        };
        let len = size(segment.p_filesz).min(libc::PATH_MAX as usize);
        let bytes = read_at(&self.file, segment.p_offset, len)?;
        let name = CStr::from_bytes_until_nul(&bytes)
            .map_err(|_| LoadError::bad_format("its loader has no name"))?;
        Ok(Some(OsStr::from_bytes(name.to_bytes()).into()))
    }

    /// Returns the bias that it got, and the end of its last page.
    fn map(&self, view: &View<'_>, memory: &Memory, bias: u64) -> Loaded<(u64, u64)> {
        let bias = if self.header.e_type == ET_DYN {
            bias
        } else {
            0
        };
        let mut end = 0;
        for segment in self.loaded_segments() {
            let mapped = self.map_segment(view, memory, segment, bias);
            end = end.max(mapped.map_err(|errno| {
                LoadError::from(errno).within(format_args!("a segment cannot be mapped"))
            })?);
        }
        Ok((bias, end))
    }

    fn map_segment(
        &self,
        view: &View<'_>,
        memory: &Memory,
        segment: &ProgramHeader,
        bias: u64,
    ) -> Result {
        require(segment.p_filesz <= segment.p_memsz, Errno::EINVAL)?;
        let lead = segment.p_vaddr % PAGE_SIZE;
        let start = Address::new(bias) + (segment.p_vaddr - lead);
        let len = lead.saturating_add(segment.p_memsz);
        let (space, placement) = (memory.space(), Placement::Fixed(start));
        space.map(placement, len, Protection::READ_WRITE, Mapping::Private)?;
        if segment.p_filesz > 0 {
            let request = MapRequest {
                placement,
                len: lead + segment.p_filesz,
                protection: Protection::READ_WRITE,
                is_shared: false,
                offset: segment.p_offset.wrapping_sub(lead),
            };
            memory.map_file(view.kernel, &self.file, request)?;
            if segment.p_filesz < segment.p_memsz {
                let zeros = vec![0; size(request.len.next_multiple_of(PAGE_SIZE) - request.len)];
                space.write(start + request.len, &zeros)?;
            }
        }
        let mut protection = Protection::NONE;
        for (flag, allowed) in [
            (PF_R, Protection::READ),
            (PF_W, Protection::WRITE),
            (PF_X, Protection::EXECUTE),
        ] {
            if segment.p_flags & flag != 0 {
                protection = protection | allowed;
            }
        }
        space.protect(start, len, protection)?;
        Ok((start + len).get().next_multiple_of(PAGE_SIZE))
    }
}

/// A program's first stack, while it is being filled.
struct Stack<'a> {
    memory: &'a Memory,
    top: u64,
}

impl<'a> Stack<'a> {
    fn map(memory: &'a Memory, len: u64) -> Result<Self> {
        let len = STACK_GUARD_LEN + len.next_multiple_of(PAGE_SIZE);
        let space = memory.space();
        let bottom = space.map(
            Placement::Anywhere,
            len,
            Protection::READ_WRITE,
            Mapping::Private,
        )?;
        space.protect(bottom, STACK_GUARD_LEN, Protection::NONE)?;
        Ok(Self {
            memory,
            top: bottom.get() + len,
        })
    }

    /// Returns where the bytes are, which is aligned as the ABI wants a stack pointer.
    fn push(&mut self, bytes: &[u8]) -> Result {
        self.top = (self.top - bytes.len() as u64) & !15;
        self.memory
            .write(self.top, bytes)
            .map_err(|_| Errno::E2BIG)?;
        Ok(self.top)
    }

    /// Lays out what the System V ABI has on a new stack, and completes the auxiliary vector.
    fn fill(&mut self, invocation: &Invocation, auxiliary: &mut Vec<[u64; 2]>) -> Result<()> {
        let Invocation {
            path,
            arguments,
            environment,
        } = invocation;
        let path_at = self.push(&[path.as_os_str().as_bytes(), &[0]].concat())?;
        // Programs that set their title count on these following one another.
        let strings = arguments.iter().chain(environment);
        let text: Vec<u8> = strings
            .flat_map(|string| string.as_bytes().iter().copied().chain([0]))
            .collect();
        let mut next = self.push(&text)?;
        let mut words = vec![arguments.len() as u64];
        for list in [arguments, environment] {
            for string in list {
                words.push(next);
                next += string.len() as u64 + 1;
            }
            words.push(0);
        }

        let mut random = [0; 16];
        getrandom(&mut random, GetRandomFlags::empty())?;
        let (user, group) = (geteuid().as_raw().into(), getegid().as_raw().into());
        let of_the_cpu = [
            libc::AT_HWCAP,
            libc::AT_HWCAP2,
            libc::AT_CLKTCK,
            AT_MINSIGSTKSZ,
        ];
        let of_the_cpu = of_the_cpu.map(|kind| [kind, sys::auxiliary_value(kind)]);
        auxiliary.extend(of_the_cpu.into_iter().filter(|&[_, value]| value != 0));
        auxiliary.extend(
            self.memory
                .stub
                .vdso
                .map(|vdso| [libc::AT_SYSINFO_EHDR, vdso]),
        );
        auxiliary.extend([
            [libc::AT_PAGESZ, PAGE_SIZE],
            [libc::AT_UID, user],
            [libc::AT_EUID, user],
            [libc::AT_GID, group],
            [libc::AT_EGID, group],
            [libc::AT_SECURE, 0],
            [libc::AT_EXECFN, path_at],
            [libc::AT_PLATFORM, self.push(b"x86_64\0")?],
            [libc::AT_RANDOM, self.push(&random)?],
            [libc::AT_NULL, 0],
        ]);
        words.extend(auxiliary.as_flattened());
        self.push(words.as_bytes()).map(drop)
    }
}
