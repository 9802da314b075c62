# List the recipes
default:
    @just --list

# Install what is needed and run every check, or only the stages named: lint test fuzz release
test *stages:
    tests/run {{ stages }}

# Formatting, clippy, rustdoc, shellcheck, ruff and cargo-deny
lint:
    tests/run lint

# Measure everything beside its baseline. Use an idle machine, and root for the fork benchmark's pins
bench:
    tests/install
    cargo bench --locked --workspace --bench '*'

# Fuzz each target, or those named, for this many seconds
fuzz seconds="600" *targets:
    tests/install
    fuzz/run {{ seconds }} {{ targets }}

# Build a static binary
static:
    packaging/build-static --release

# Run a command line under Linux 6.12 with two soft-RoCE devices
vm command:
    tests/vm/run-in-linux-vm {{ quote(command) }}

# Build and open the API reference
doc:
    cargo doc --workspace --no-deps --open
