//! Has the C compiler hold the declarations to the makers' headers.

use std::fmt::Write;
use std::process::Command;
use std::{env, fs};

use pinfork_testkit::{Need, cuda_toolkit, fixture, require, run, scratch};

pub(super) struct Declared {
    pub(super) sizes: &'static [(&'static str, usize)],
    pub(super) constants: &'static [(&'static str, i64)],
    pub(super) functions: &'static [(&'static str, &'static [&'static str], &'static str)],
}

fn in_c(rust: &str) -> String {
    match rust.split_once(' ') {
        Some(("*mut", target)) => format!("{} *", in_c(target)),
        Some(("*const", target)) => format!("{} const *", in_c(target)),
        _ => match rust {
            "usize" => "size_t".into(),
            "u32" | "u64" => format!("uint{}_t", &rust[1..]),
            "c_uint" | "c_ulong" => format!("unsigned {}", &rust[3..]),
            _ => rust.trim_start_matches("c_").into(),
        },
    }
}

fn check(declared: &Declared, header: &str) {
    let mut source = format!("#include \"{header}\"\n");
    let mut assert = |claim: String| writeln!(source, "_Static_assert({claim}, \"\");").unwrap();
    for (name, size) in declared.sizes {
        assert(format!("sizeof({name}) == {size}"));
    }
    for (name, value) in declared.constants {
        assert(format!("{name} == {value}"));
    }
    for (name, arguments, result) in declared.functions {
        let arguments = arguments.iter().map(|argument| in_c(argument));
        let (arguments, result) = (arguments.collect::<Vec<_>>().join(", "), in_c(result));
        assert(format!(
            "__builtin_types_compatible_p(typeof({name}), {result}({arguments}))"
        ));
    }
    let folder = scratch();
    let file = folder.path().join("check.c");
    fs::write(&file, source).unwrap();
    run(Command::new("cc").arg("-fsyntax-only").arg(file)).success();
}

#[test]
fn cuda_is_declared_as_in_its_header() {
    require!(Need::Conda);
    let header = cuda_toolkit().join("include/cuda.h");
    check(&super::cuda::DECLARED, header.to_str().unwrap());
}

/// No distribution packages GDRCopy, so unless `GDRAPI_H` names its header, this holds only the
/// stand-in and the declarations to each other.
#[test]
fn gdrcopy_is_declared_as_in_its_header() {
    let stand_in = || fixture("clients/gpu/gdrapi.c").display().to_string();
    let header = env::var("GDRAPI_H").unwrap_or_else(|_| stand_in());
    check(&super::gdr::DECLARED, &header);
}
