//! The guest's executable: an ELF header in front of the code that was assembled into this crate.

use alloc::vec::Vec;

use super::sys::{BUFFER, ELF_MACHINE, MEMORY_LEN, code};

/// Where the file is mapped, which is where linkers put a static program.
const TEXT: u64 = 0x40_0000;
const HEADER_LEN: u16 = 64;
const SEGMENT_LEN: u16 = 56;
/// The largest page of either architecture.
const ALIGNMENT: u64 = 64 << 10;

/// The probe guest, as a static ELF executable of about 1 KiB for this architecture.
pub fn program() -> Vec<u8> {
    const ET_EXEC: u16 = 2;
    const PT_LOAD: u32 = 1;
    const READ_EXECUTE: u32 = 5;
    const READ_WRITE: u32 = 6;
    let code_offset = u64::from(HEADER_LEN + 2 * SEGMENT_LEN);
    let file_len = code_offset + code().len() as u64;

    // Elf64_Ehdr: 64 bits, little-endian, version 1, and no section.
    let mut file = b"\x7fELF\x02\x01\x01\0\0\0\0\0\0\0\0\0".to_vec();
    file.extend([ET_EXEC, ELF_MACHINE, 1, 0].map(u16::to_le_bytes).concat());
    let places = [TEXT + code_offset, HEADER_LEN.into(), 0];
    file.extend(places.map(u64::to_le_bytes).concat());
    let sizes = [0, 0, HEADER_LEN, SEGMENT_LEN, 2, 0, 0, 0];
    file.extend(sizes.map(u16::to_le_bytes).concat());

    for (flags, address, in_file, in_memory) in [
        (READ_EXECUTE, TEXT, file_len, file_len),
        (READ_WRITE, BUFFER, 0, MEMORY_LEN),
    ] {
        // Elf64_Phdr
        file.extend([PT_LOAD, flags].map(u32::to_le_bytes).concat());
        let fields = [0, address, address, in_file, in_memory, ALIGNMENT];
        file.extend(fields.map(u64::to_le_bytes).concat());
    }
    file.extend(code());
    file
}
