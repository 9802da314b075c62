//! Gets a buffer as a communication library would, and says where it came from.
//!
//! usage: buffer [--or-host-memory] [--force-pcie]

use std::env;
use std::process::ExitCode;

use pinfork_gpu::{Gpu, PinError, Property};

fn main() -> ExitCode {
    tracing_subscriber::fmt().init();
    match show() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("{error}");
            ExitCode::FAILURE
        }
    }
}

fn show() -> Result<(), PinError> {
    let mut gpu = Gpu::open(0)?;
    if env::args().any(|word| word == "--or-host-memory") {
        gpu = gpu.or_host_memory();
    }
    if env::args().any(|word| word == "--force-pcie") {
        gpu = gpu.require(Property::ForcePcie);
    }
    let mut buffer = gpu.buffer(4096)?;
    buffer.write(0, b"ready")?;
    let (address, provenance) = (buffer.device_address()?, buffer.provenance());
    let source = provenance.source().unwrap_or_default();
    println!("{} has it at {address:#x}, from {source}", gpu.name());
    for passed_over in provenance.passed_over() {
        println!("passed over {passed_over}");
    }
    for lost in provenance.lost() {
        println!("it lacks {lost}");
    }
    Ok(())
}
