//! Builds the programs of `tests/compat/` that need the command, or several crates.

#[path = "../../../tests/compat/command_line.rs"]
mod command_line;
#[path = "../../../tests/compat/command_line_2.rs"]
mod command_line_2;
#[path = "../../../tests/compat/oci.rs"]
mod oci;
#[path = "../../../tests/compat/supervisor_hooks.rs"]
mod supervisor_hooks;
