//! Mapping a static executable and its first stack.

use std::ffi::OsString;
use std::fs::File;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;

use anyhow::{Context, Result, ensure};
use elf::ElfBytes;
use elf::abi::{EM_X86_64, ET_DYN, ET_EXEC, PF_R, PF_W, PF_X, PT_INTERP, PT_LOAD};
use elf::endian::LittleEndian;
use elf::segment::ProgramHeader;
use pinfork_mm::manager::{
    Address, AddressSpace, Manager, Mapping, MemoryFile, PAGE_SIZE, Placement, Protection,
};

use crate::task::Task;

const STACK_LEN: u64 = 8 << 20;
/// Where a position-independent program goes.
const BIAS: u64 = 0x1000_0000;

/// Makes `task` ready to run `program`, with `arguments` and an empty environment.
pub(crate) fn load(
    manager: &Manager,
    task: &mut Task,
    program: &[u8],
    arguments: &[OsString],
) -> Result<()> {
    let elf = ElfBytes::<LittleEndian>::minimal_parse(program).context("it is no ELF program")?;
    let (header, segments) = (elf.ehdr, elf.segments().context("it is not linked")?);
    ensure!(
        header.e_machine == EM_X86_64 && [ET_EXEC, ET_DYN].contains(&header.e_type),
        "it is no x86-64 program"
    );
    ensure!(
        segments.iter().all(|segment| segment.p_type != PT_INTERP),
        "it is dynamically linked; link it with -static"
    );
    let bias = Address::new(if header.e_type == ET_DYN { BIAS } else { 0 });

    let file = manager.file()?;
    file.write(0, program)?;
    let (mut end, mut headers_at) = (0, 0);
    for segment in segments
        .iter()
        .filter(|segment| segment.p_type == PT_LOAD && segment.p_memsz > 0)
    {
        end = end.max(
            map_segment(&task.space, &file, &segment, bias)
                .context("a segment cannot be mapped")?,
        );
        if segment.p_offset == 0 {
            headers_at = (bias + segment.p_vaddr + header.e_phoff).get();
        }
    }
    task.heap = end..end;
    task.registers.rip = (bias + header.e_entry).get();
    task.registers.orig_rax = u64::MAX;
    let auxiliary = [
        [libc::AT_PHDR, headers_at],
        [libc::AT_PHENT, header.e_phentsize.into()],
        [libc::AT_PHNUM, header.e_phnum.into()],
        [libc::AT_PAGESZ, PAGE_SIZE],
        [libc::AT_ENTRY, task.registers.rip],
    ];
    task.registers.rsp = map_stack(&task.space, arguments, auxiliary.as_flattened())?;
    Ok(())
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
fn map_stack(space: &AddressSpace, arguments: &[OsString], auxiliary: &[u64]) -> Result<u64> {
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
    File::open("/dev/urandom")?.read_exact(&mut random)?;
    let mut words = vec![arguments.len() as u64];
    for argument in arguments {
        words.push(push(&[argument.as_bytes(), &[0]].concat())?);
    }
    // The arguments end, and so does the environment.
    words.extend([0, 0]);
    words.extend(auxiliary);
    words.extend([libc::AT_RANDOM, push(&random)?, libc::AT_NULL, 0]);
    push(
        &words
            .into_iter()
            .flat_map(u64::to_ne_bytes)
            .collect::<Vec<_>>(),
    )
}
