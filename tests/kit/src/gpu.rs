//! The stand-ins for CUDA and GDRCopy. `tests/clients/gpu/` lists the variables that steer them.

use std::path::{Path, PathBuf};

use crate::{compile, conda};

/// Where conda-forge's CUDA headers and stub library are.
pub fn cuda_toolkit() -> PathBuf {
    conda().join("targets/x86_64-linux")
}

/// Builds the stand-in for libcuda in `folder`, for `LD_LIBRARY_PATH`.
#[track_caller]
pub fn stand_in_for_cuda(folder: &Path) {
    let headers = format!("-I{}/include", cuda_toolkit().display());
    let flags = [
        "-shared",
        "-fPIC",
        "-Wl,-soname,libcuda.so.1",
        &headers,
        "-luring",
    ];
    compile("clients/gpu/cuda.c", folder.join("libcuda.so.1"), &flags);
}

/// Builds the stand-in for libgdrapi in `folder`, with these compiler flags.
#[track_caller]
pub fn stand_in_for_gdrcopy(folder: &Path, flags: &[&str]) {
    let flags = [&["-shared", "-fPIC"], flags].concat();
    compile(
        "clients/gpu/gdrapi.c",
        folder.join("libgdrapi.so.2"),
        &flags,
    );
}
