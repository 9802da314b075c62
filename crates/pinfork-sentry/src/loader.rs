//! Mapping an executable, its dynamic loader if it has one, and its first stack.

use std::ffi::{CStr, OsStr, OsString};
use std::fs::File;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use elf::ElfBytes;
use elf::abi::{EM_X86_64, ET_DYN, ET_EXEC, PF_R, PF_W, PF_X, PT_INTERP, PT_LOAD};
use elf::endian::LittleEndian;
use elf::segment::ProgramHeader;
use pinfork_mm::manager::{
    Address, AddressSpace, Manager, Mapping, MemoryFile, PAGE_SIZE, Placement, Protection,
};
use rustix::rand::{GetRandomFlags, getrandom};

use crate::kernel::Kernel;
use crate::share;
use crate::task::Task;

pub(crate) const MAX_PROGRAM_LEN: usize = 256 << 20;
pub(crate) const STACK_LEN: u64 = 8 << 20;
/// Where a position-independent program goes, and where its loader does.
const PROGRAM_BIAS: u64 = 0x1000_0000;
const LOADER_BIAS: u64 = 0x100_0000_0000;

/// An ELF file, mapped.
struct Image {
    entry: u64,
    end: u64,
    /// What the auxiliary vector says about it.
    auxiliary: Vec<[u64; 2]>,
    loader: Option<PathBuf>,
}

pub(crate) fn read_file(path: &Path, limit: usize) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(path)?
        .take(limit as u64 + 1)
        .read_to_end(&mut bytes)?;
    ensure!(
        bytes.len() <= limit,
        "it is larger than {} MiB",
        limit >> 20
    );
    Ok(bytes)
}

impl Kernel {
    /// Makes `task` ready to run `program` with `arguments`.
    pub(crate) fn load(
        &self,
        task: &mut Task,
        program: &[u8],
        arguments: &[OsString],
    ) -> Result<()> {
        let mut image = map_image(&self.manager, &task.space, program, PROGRAM_BIAS)?;
        if let Some(path) = &image.loader {
            ensure!(
                self.share.is_some(),
                "it is dynamically linked; link it with -static, or pass --share-host"
            );
            // The program names it, and merely opening a device can have an effect.
            ensure!(
                path.is_file() || !path.exists(),
                "its loader {path:?} is no regular file"
            );
            let loader = read_file(path, MAX_PROGRAM_LEN)
                .and_then(|loader| map_image(&self.manager, &task.space, &loader, LOADER_BIAS))
                .with_context(|| format!("cannot load its loader {path:?}"))?;
            image.entry = loader.entry;
            image.auxiliary.push([libc::AT_BASE, LOADER_BIAS]);
        }
        let environment = match self.share {
            Some(_) => share::environment(),
            None => Vec::new(),
        };
        task.heap = image.end..image.end;
        task.registers.rip = image.entry;
        task.registers.orig_rax = u64::MAX;
        task.registers.rsp = map_stack(&task.space, [arguments, &environment], &image.auxiliary)?;
        Ok(())
    }
}

fn map_image(manager: &Manager, space: &AddressSpace, bytes: &[u8], bias: u64) -> Result<Image> {
    let elf = ElfBytes::<LittleEndian>::minimal_parse(bytes).context("it is no ELF program")?;
    let (header, segments) = (elf.ehdr, elf.segments().context("it is not linked")?);
    ensure!(
        header.e_machine == EM_X86_64 && [ET_EXEC, ET_DYN].contains(&header.e_type),
        "it is no x86-64 program"
    );
    let bias = Address::new(if header.e_type == ET_DYN { bias } else { 0 });
    let file = manager.file()?;
    let (mut end, mut headers_at, mut loader) = (0, 0, None);
    for segment in segments {
        let contents = || {
            elf.segment_data(&segment)
                .context("a segment is past its end")
        };
        if segment.p_type == PT_INTERP {
            let name = CStr::from_bytes_until_nul(contents()?).context("its loader has no name")?;
            loader = Some(OsStr::from_bytes(name.to_bytes()).into());
        }
        if segment.p_type == PT_LOAD && segment.p_memsz > 0 {
            if segment.p_filesz > 0 {
                file.write(segment.p_offset, contents()?)?;
            }
            let mapped = map_segment(space, &file, &segment, bias);
            end = end.max(mapped.context("a segment cannot be mapped")?);
            if segment.p_offset == 0 {
                headers_at = (bias + segment.p_vaddr + header.e_phoff).get();
            }
        }
    }
    let entry = (bias + header.e_entry).get();
    let auxiliary = vec![
        [libc::AT_PHDR, headers_at],
        [libc::AT_PHENT, header.e_phentsize.into()],
        [libc::AT_PHNUM, header.e_phnum.into()],
        [libc::AT_PAGESZ, PAGE_SIZE],
        [libc::AT_ENTRY, entry],
    ];
    Ok(Image {
        entry,
        end,
        auxiliary,
        loader,
    })
}

/// Returns the end of the segment's last page.
fn map_segment(
    space: &AddressSpace,
    file: &MemoryFile,
    segment: &ProgramHeader,
    bias: Address,
) -> Result<u64> {
    let lead = segment.p_vaddr % PAGE_SIZE;
    let (start, len) = (
        bias + (segment.p_vaddr - lead),
        lead.saturating_add(segment.p_memsz),
    );
    ensure!(segment.p_filesz <= segment.p_memsz, "its sizes disagree");
    space.map(
        Placement::Fixed(start),
        len,
        Protection::READ_WRITE,
        Mapping::Private,
    )?;
    if segment.p_filesz > 0 {
        let (from_file, contents) = (
            lead + segment.p_filesz,
            Mapping::PrivateFile(file, segment.p_offset.wrapping_sub(lead)),
        );
        space.map(
            Placement::Fixed(start),
            from_file,
            Protection::READ_WRITE,
            contents,
        )?;
        if segment.p_filesz < segment.p_memsz {
            let zeros: Vec<u8> = (from_file..from_file.next_multiple_of(PAGE_SIZE))
                .map(|_| 0)
                .collect();
            space.write(start + from_file, &zeros)?;
        }
    }
    let flags = [
        (PF_R, Protection::READ),
        (PF_W, Protection::WRITE),
        (PF_X, Protection::EXECUTE),
    ];
    let granted = flags
        .into_iter()
        .filter(|(flag, _)| segment.p_flags & flag != 0);
    space.protect(
        start,
        len,
        granted.fold(Protection::NONE, |all, (_, one)| all | one),
    )?;
    Ok((start + len).get().next_multiple_of(PAGE_SIZE))
}

/// Lays out what the System V ABI has on a new stack, and returns the stack pointer.
///
/// The `lists` are the arguments and the environment.
fn map_stack(space: &AddressSpace, lists: [&[OsString]; 2], auxiliary: &[[u64; 2]]) -> Result<u64> {
    let bottom = space.map(
        Placement::Anywhere,
        PAGE_SIZE + STACK_LEN,
        Protection::READ_WRITE,
        Mapping::Private,
    )?;
    space.protect(bottom, PAGE_SIZE, Protection::NONE)?;
    let mut top = bottom.get() + PAGE_SIZE + STACK_LEN;
    let mut push = |bytes: &[u8]| {
        top = (top - bytes.len() as u64) & !15;
        space
            .write(Address::new(top), bytes)
            .map(|()| top)
            .context("its arguments are too long")
    };
    let mut random = [0; 16];
    getrandom(&mut random, GetRandomFlags::empty())?;
    let mut words = vec![lists[0].len() as u64];
    for list in lists {
        for text in list {
            words.push(push(&[text.as_bytes(), &[0]].concat())?);
        }
        words.push(0);
    }
    words.extend(auxiliary.as_flattened());
    words.extend([libc::AT_RANDOM, push(&random)?, libc::AT_NULL, 0]);
    push(
        &words
            .into_iter()
            .flat_map(u64::to_ne_bytes)
            .collect::<Vec<_>>(),
    )
}
