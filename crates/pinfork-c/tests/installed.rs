//! C programs, built outside the checkout against the installed library.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Mutex;
use std::{env, fs};

use pinfork_testkit::{
    Need, TempDir, cannot_run, compile, copy_program, deny_in, require, run, scratch, vm,
};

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
        let mut copy = Command::new("cp");
        copy.args(["-r", "examples/.", "tests/c/."])
            .arg(prefix.path());
        run(copy.current_dir(CRATE)).success();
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
        "{CC} -DNO_STD embedder.c no_std.c $(pkg-config --cflags --libs pinfork) -o embedder
         sed -i s/PINFORK_DEVICES_HOST/PINFORK_DEVICES_UNLISTED/ own_manager/main.c
         {CC} own_manager/*.c no_std.c $(pkg-config --cflags --libs pinfork) -o in-c"
    ));
    assert_eq!(installed.shell("./embedder"), "all passed\n");
    // These two launch the probe guest.
    assert_eq!(installed.shell("./in-c 2>&1"), "in-c: COPY_ON_FORK=1\n");
    let broken = installed.shell("./in-c --broken-pin 2>&1");
    assert!(
        broken.starts_with("in-c: COPY_ON_FORK=0, because it is refuted"),
        "{broken}"
    );
}

/// What `fork_state.c` and `transfer.c` print on a sound kernel.
const SOUND: &str = r#"IBV_FORK_UNNEEDED
device sees "from the parent": correct
parent sees "from the device": correct
child sees "before fork": correct
"#;

/// The same where fork overlooks pins. `transfer.c` does not heed the 0, so it shows the loss.
const BROKEN: &str = r#"IBV_FORK_DISABLED
device sees "before fork": STALE
parent sees "from the parent": STALE
child sees "from the device": STALE
"#;

/// It has pinfork-sandbox's example too, so that the two share a boot.
#[test]
fn the_examples_with_their_own_manager_transfer_after_fork_on_soft_roce() {
    require!(
        TOOLS[0],
        Need::Vm,
        Need::Package("libibverbs-dev"),
        Need::Package("libnl-route-3-dev")
    );
    let this_test = env::current_exe().unwrap();
    let in_rust = this_test
        .parent()
        .unwrap()
        .with_file_name("examples/own_manager");
    if !in_rust.exists() {
        return cannot_run("it needs `cargo build -p pinfork-sandbox --example own_manager`");
    }
    let installed = Installed::new(&["--debug"]);
    copy_program(in_rust, installed.path("in-rust"));
    installed.shell(&format!(
        "{CC} own_manager/*.c $(pkg-config --cflags --libs pinfork) -o in-c
         {CC} host_devices.c $(pkg-config --cflags --libs pinfork) -o host_devices"
    ));
    let flags = [
        "-static",
        "-DRDMA_STATIC_PROVIDERS=rxe",
        "-Wl,--start-group",
        "-libverbs",
        "-lrxe-rdmav34",
        "-Wl,--end-group",
        "-lnl-route-3",
        "-lnl-3",
    ];
    compile("clients/fork_state.c", installed.path("ask"), &flags);
    compile(
        "clients/sentry/transfer.c",
        installed.path("transfer"),
        &flags,
    );

    let script = r#"
        cd "$0"; export LD_LIBRARY_PATH=lib
        for kernel in ./in-rust ./in-c; do
            $kernel ./ask ./transfer
            $kernel --broken-pin ./ask ./transfer
        done
        ./host_devices 192.0.2.1
    "#;
    let ran = run(vm().args(["bash", "-c", script]).arg(installed.0.path()));
    let expected = [SOUND, BROKEN, SOUND, BROKEN, "all passed\n"].concat();
    assert_eq!(ran.stdout, expected, "{}", ran.stderr);
    assert_eq!(ran.stderr.matches("because it is refuted").count(), 2);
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
