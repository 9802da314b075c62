//! C programs, built outside the checkout against the installed library.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Mutex;

use pinfork_testkit::{Need, TempDir, compile, deny_in, require, run, scratch};

const CRATE: &str = env!("CARGO_MANIFEST_DIR");
const TOOLS: [Need; 2] = [Need::Program("pkg-config"), Need::Program("valgrind")];

/// A prefix, which also holds the programs that are built against it.
struct Installed(TempDir);

impl Installed {
    fn new(options: &[&str]) -> Self {
        let (prefix, mut install) = (scratch(), Command::new(format!("{CRATE}/install")));
        // The builds share a folder, and leave a library of one name in it.
        static BUILDING: Mutex<()> = Mutex::new(());
        let _turn = BUILDING.lock();
        let target = concat!(env!("CARGO_TARGET_TMPDIR"), "/pinfork-c");
        install
            .env("CARGO_TARGET_DIR", target)
            .env("CARGO_INCREMENTAL", "0");
        run(install.args(options).arg(prefix.path())).success();
        for file in [
            "examples/trace.c",
            "tests/c/embedder.c",
            "tests/c/toy.c",
            "tests/c/no_std.c",
        ] {
            let file = Path::new(CRATE).join(file);
            fs::copy(&file, prefix.path().join(file.file_name().unwrap())).unwrap();
        }
        Self(prefix)
    }

    /// A shell command in the prefix.
    fn shell(&self, script: &str) -> String {
        let mut shell = Command::new("sh");
        shell.args(["-ec", script]).current_dir(&self.0);
        shell.env("PKG_CONFIG_PATH", self.path("lib/pkgconfig"));
        run(shell.env("LD_LIBRARY_PATH", self.path("lib"))).success()
    }

    fn path(&self, below: &str) -> PathBuf {
        self.0.path().join(below)
    }
}

const CC: &str = "cc -O1 -Wall -Werror";

#[test]
fn c_programs_link_both_ways_and_static_libibverbs_hears_1() {
    require!(
        TOOLS[0],
        TOOLS[1],
        Need::Package("libibverbs-dev"),
        Need::Package("libnl-route-3-dev")
    );
    let installed = Installed::new(&["--debug"]);
    let flags = ["-static", "-libverbs", "-lnl-route-3", "-lnl-3"];
    compile("clients/fork_state.c", installed.path("client"), &flags);
    installed.shell(&format!(
        "{CC} trace.c $(pkg-config --cflags --libs pinfork) -o trace
         {CC} trace.c -static $(pkg-config --static --cflags --libs pinfork) -o trace-static
         {CC} embedder.c $(pkg-config --cflags --libs pinfork) -o embedder"
    ));
    assert!(
        installed
            .shell("ldd trace")
            .contains("libpinfork.so.1 => /")
    );
    for tracer in ["./trace", "./trace-static"] {
        assert_eq!(
            installed.shell(&format!("{tracer} ./client")),
            "IBV_FORK_UNNEEDED\n"
        );
    }
    let deny = deny_in(&installed.0);
    let without_pins = installed.shell(&format!("{deny} io_uring -- ./trace-static ./client 2>&1"));
    assert!(
        without_pins
            .starts_with("trace: the guest will hear COPY_ON_FORK=0, because it is unconfirmed"),
        "{without_pins}"
    );
    assert!(without_pins.ends_with("IBV_FORK_DISABLED\n"));
    assert_eq!(installed.shell("./embedder"), "all passed\n");
    let valgrind = "valgrind -q --leak-check=full --error-exitcode=9 ./embedder quick";
    assert_eq!(installed.shell(valgrind), "all passed\n");
}

#[test]
fn the_build_without_std_is_as_strict_and_imports_only_four_functions() {
    require!(TOOLS[0], TOOLS[1]);
    let installed = Installed::new(&["--no-std", "--debug"]);
    let imports = installed.shell("nm --undefined-only --format=just-symbols lib/libpinfork.a");
    // A C compiler, too, takes these for granted in a freestanding program.
    let assumed = ["memcmp", "memcpy", "memmove", "memset"];
    let imports: BTreeSet<_> = imports
        .lines()
        .filter(|name| !assumed.contains(name))
        .collect();
    assert_eq!(
        imports,
        [
            "pinfork_abort",
            "pinfork_allocate",
            "pinfork_free",
            "pinfork_now_ns"
        ]
        .into()
    );
    installed.shell(&format!(
        "{CC} -DNO_STD embedder.c no_std.c $(pkg-config --cflags --libs pinfork) -o embedder"
    ));
    assert_eq!(installed.shell("./embedder"), "all passed\n");
}

#[test]
fn the_header_is_what_cbindgen_makes() {
    let config = cbindgen::Config::from_file(format!("{CRATE}/cbindgen.toml")).unwrap();
    let builder = cbindgen::Builder::new().with_config(config);
    let bindings = builder.with_src(format!("{CRATE}/src/lib.rs")).generate();
    let made = Path::new(env!("CARGO_TARGET_TMPDIR")).join("pinfork.h");
    bindings.unwrap().write_to_file(&made);
    let kept = Path::new(CRATE).join("include/pinfork.h");
    let is_current = fs::read(&made).unwrap() == fs::read(&kept).unwrap_or_default();
    assert!(
        is_current,
        "it is stale: cp {} {}",
        made.display(),
        kept.display()
    );
}
