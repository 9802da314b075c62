//! Where a kernel already says 1, `run` leaves the job to it.

use pinfork_testkit::{Need, fixture, require, run, vm};

use crate::stage::{VERBS, shell, stage};

#[test]
fn an_outer_pinfork_that_says_1_is_left_to_answer() {
    require!(VERBS);
    let folder = stage("hard_guest");
    let outer = "./pinfork run --always-serve";
    let filters = "grep Seccomp_filters /proc/self/status";
    let nested = shell(&folder, &format!("{outer} ./pinfork run {filters}"));
    assert_eq!(nested, shell(&folder, &format!("{outer} {filters}")));

    let unconfirmed = "./deny io_uring -- ./pinfork run --pin-sources io_uring";
    let heard = shell(
        &folder,
        &format!("{outer} {unconfirmed} ./guest descriptors 0"),
    );
    assert_eq!(heard.stderr, "");
    assert_eq!(heard.success(), "heard 1 in 100 of 100\n");

    for (inner, why) in [
        (format!("{unconfirmed} --require-copy-on-fork"), "required"),
        ("./pinfork run --pin-sources vmsplice".into(), "overrides"),
        ("./pinfork run --devices none".into(), "only one"),
    ] {
        let refused = shell(&folder, &format!("{outer} {inner} echo started"));
        assert_eq!((refused.status, refused.stdout.as_str()), (125, ""));
        assert!(refused.stderr.contains(why), "{refused:?}");
    }
}

#[test]
fn linux_is_left_to_answer_even_where_the_experiment_cannot_run() {
    require!(VERBS, Need::Vm, Need::Package("libfabric-dev"));
    let folder = stage("hard_guest");
    let script = r#"
        filter() { echo "$* -> $(./pinfork run "$@" -- awk '/^Seccomp:/ {print $2}' /proc/self/status)"; }
        filter
        filter --require-copy-on-fork
        filter --always-serve
        filter --only rxe0
        ./pinfork run --pin-sources vmsplice 2>&1 | grep -oE "overrides the kernel's 1|\(COPY_ON_FORK=.\)"
        echo 2 >/proc/sys/kernel/io_uring_disabled
        ip link set dummy0 down
        filter
        ./pinfork run -- ./guest descriptors 0 2>&1
        "$0" ./pinfork run --
        ./pinfork run --require-copy-on-fork -- true 2>/dev/null; echo $?
        ./pinfork run --only rxe0 2>&1 | grep -oE "overrides the kernel's 1|\(COPY_ON_FORK=.\)""#;
    let expected = " -> 0
--require-copy-on-fork -> 0
--always-serve -> 2
--only rxe0 -> 2
overrides the kernel's 1
(COPY_ON_FORK=0)
 -> 0
heard 1 in 100 of 100
fork survived
125
overrides the kernel's 1
(COPY_ON_FORK=0)
";
    let mut boot = vm();
    boot.args(["-n", "1", "bash", "-c", script]);
    boot.arg(fixture("clients/efa/run")).current_dir(&folder);
    assert_eq!(run(&mut boot).success(), expected);
}
