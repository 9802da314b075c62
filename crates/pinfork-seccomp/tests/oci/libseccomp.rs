//! Compiles a filter with the real libseccomp, and runs the BPF that comes out.

use std::fmt::Write;
use std::fs::{self, File};
use std::path::PathBuf;
use std::process::Command;

use pinfork_testkit::{TempDir, compile, scratch};

use crate::model::Filter;

pub(crate) const X86_64: u32 = 0xc000_003e;
pub(crate) const I386: u32 = 0x4000_0003;

pub(crate) struct Compiler {
    folder: TempDir,
    program: PathBuf,
}

/// Classic BPF, as `struct sock_filter`s.
pub(crate) struct Program(Vec<[u8; 8]>);

impl Compiler {
    pub(crate) fn new() -> Self {
        let folder: TempDir = scratch();
        let output: PathBuf = folder.path().join("libseccomp");
        let program: PathBuf = compile("clients/libseccomp.c", output, &["-lseccomp"]);
        Self { folder, program }
    }

    /// The error is libseccomp's complaint.
    pub(crate) fn compile(&self, filter: &Filter) -> Result<Program, String> {
        let names: &[String] = &filter.architectures;
        let mut text = format!("{} {} {}\n", filter.default, names.len(), names.join(" "));
        for rule in &filter.rules {
            writeln!(
                text,
                "{} {} {}",
                rule.call,
                rule.action,
                rule.conditions.len()
            )
            .unwrap();
            for c in &rule.conditions {
                let operator: usize = c.operator + 1;
                writeln!(
                    text,
                    "{} {operator} {} {}",
                    c.argument, c.value, c.value_two
                )
                .unwrap();
            }
        }
        let input: PathBuf = self.folder.path().join("rules");
        fs::write(&input, text).unwrap();
        // A limit on CPU time, in case libseccomp loops on a strange base.
        let mut command = Command::new("sh");
        command
            .args(["-c", "ulimit -t 10; exec \"$0\""])
            .arg(&self.program);
        let output = command.stdin(File::open(input).unwrap()).output().unwrap();
        match output.status.success() {
            true => Ok(Program(output.stdout.as_chunks().0.to_vec())),
            false => Err(format!("{output:?}")),
        }
    }
}

impl Program {
    pub(crate) fn len(&self) -> usize {
        self.0.len()
    }

    pub(crate) fn run(&self, architecture: u32, number: u32, arguments: [u64; 6]) -> u32 {
        let mut data: Vec<u8> = [number, architecture, 0, 0].map(u32::to_le_bytes).concat();
        data.extend(arguments.map(u64::to_le_bytes).concat());
        let (mut at, mut accumulator) = (0_usize, 0_u32);
        loop {
            let [code, _, if_true, if_false, constant @ ..] = self.0[at];
            let constant = u32::from_le_bytes(constant);
            let jump = |holds: bool| usize::from(if holds { if_true } else { if_false });
            at += 1;
            match code {
                0x20 => accumulator = u32::from_le_bytes(data.as_chunks().0[constant as usize / 4]),
                0x54 => accumulator &= constant,
                0x05 => at += constant as usize,
                0x15 => at += jump(accumulator == constant),
                0x25 => at += jump(accumulator > constant),
                0x35 => at += jump(accumulator >= constant),
                0x06 => return constant,
                _ => panic!("libseccomp wrote the instruction {code:#x}"),
            }
        }
    }
}
