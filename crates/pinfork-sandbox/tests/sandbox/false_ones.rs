//! Every known way to a 1 over a broken fork gives 0. The crate's docs have those that do not compile.

use pinfork_sandbox::{Errno, Experiment, Options, Sandbox, Task, Verdict, manager};

use crate::own_kernel::{Fault, OwnKernel};
use crate::process::{Process, managed, no_devices, sound_sandbox};

fn sandbox_with(fault: Option<Fault>) -> Sandbox<OwnKernel> {
    Sandbox::new(OwnKernel::new(fault), no_devices()).unwrap()
}

fn why_its_guest_hears_0(sandbox: &Sandbox<OwnKernel>) -> String {
    assert_eq!(Process::spawn(sandbox).hears(), 0);
    sandbox.copy_on_fork().why_not().unwrap().to_owned()
}

fn assert_0(fault: Fault, reason: &str) {
    let why = why_its_guest_hears_0(&sandbox_with(Some(fault)));
    assert!(why.contains(reason), "{fault:?}: {why}");
}

#[test]
fn the_guests_of_a_sound_kernel_and_their_children_hear_1() {
    let mut parent = Process::spawn(&sandbox_with(None));
    assert_eq!([parent.hears(), parent.fork().hears()], [1, 1]);
}

#[test]
fn a_fork_that_shares_pinned_pages_gives_0_at_the_defaults() {
    assert_0(Fault::ForkSharesPinnedPages, "refuted");
    let plain_cow = managed(manager::Options::default().plain_copy_on_write());
    let sandbox = Sandbox::new(plain_cow, no_devices()).unwrap();
    assert_eq!(Process::spawn(&sandbox).hears(), 0);
}

#[test]
fn a_device_that_follows_addresses_gives_0() {
    assert_0(Fault::DeviceFollowsAddresses, "refuted");
}

#[test]
fn a_fault_in_the_pin_that_the_proxy_uses_gives_0() {
    assert_0(Fault::PinIsACopy, "refuted: in step no-fork");
    assert_0(Fault::PinIsTooShort, "shorter than was asked for");
    assert_0(Fault::PinStartsAtItsPage, "as far into its page");
}

#[test]
fn an_operation_that_is_neither_implemented_nor_declared_lacking_gives_0() {
    assert_0(Fault::ClaimsEveryFeature, "unconfirmed");
}

#[test]
fn a_kernel_that_declares_no_fork_gets_a_1_or_a_fork_and_never_both() {
    let sandbox = sandbox_with(Some(Fault::HidesItsFork));
    assert_eq!(Process::spawn(&sandbox).hears(), 1);
    let guest = sandbox.spawn(()).unwrap();
    assert_eq!(guest.fork(()).err(), Some(Errno::ENOSYS));

    let (kernel, lazy) = (
        OwnKernel::new(Some(Fault::HidesItsFork)),
        Options::default().lazy(),
    );
    let sandbox = Sandbox::with_options(kernel, no_devices(), lazy).unwrap();
    sandbox.spawn(()).unwrap().fork(()).unwrap();
    assert!(why_its_guest_hears_0(&sandbox).contains("has forked a guest"));
    sandbox.spawn(()).unwrap().fork(()).unwrap();
}

#[test]
fn an_experiment_that_cannot_start_gives_0_and_its_cause() {
    assert_0(Fault::ExperimentCannotStart, "there is no CPU to spare");
}

#[test]
fn an_experiment_on_another_managers_guests_gives_0() {
    let kernel = OwnKernel::new(Some(Fault::ForkSharesPinnedPages));
    kernel.stand_in.replace(Some(sandbox_with(None)));
    let why = why_its_guest_hears_0(&Sandbox::new(kernel, no_devices()).unwrap());
    assert!(why.contains("a guest of another sandbox"), "{why}");
}

#[test]
fn a_guest_of_another_manager_hears_0_on_a_socket_that_says_1() {
    let mut owner = Process::spawn(&sound_sandbox());
    let socket = owner.socket();
    let mut stranger = Process::spawn(&sandbox_with(Some(Fault::ForkSharesPinnedPages)));
    let handed_over = stranger.task.install(owner.file(socket), false).unwrap();
    assert_eq!(stranger.hears_on(handed_over.try_into().unwrap()), 0);
    assert_eq!(owner.hears_on(socket), 1);
}

#[test]
fn a_refutation_after_a_change_withdraws_the_1_for_good() {
    let sandbox = sandbox_with(None);
    let mut process = Process::spawn(&sandbox);
    let open_before = process.socket();
    assert_eq!(process.hears_on(open_before), 1);

    let brief = Experiment::default().brief();
    (sandbox.kernel().fault).set(Some(Fault::ForkSharesPinnedPages));
    let report = sandbox.confirm(&brief).unwrap();
    assert!(matches!(report.verdict(), Verdict::Refuted(_)));
    assert_eq!(process.hears_on(open_before), 0);

    sandbox.kernel().fault.set(None);
    let report = sandbox.confirm(&brief).unwrap();
    assert!(matches!(report.verdict(), Verdict::Unconfirmed(_)));
    assert!(why_its_guest_hears_0(&sandbox).contains("refuted"));
}

#[test]
fn a_refutation_of_the_manager_behind_the_sandboxs_back_withdraws_the_1() {
    let sandbox = sound_sandbox();
    sandbox.kernel().manager().identity().refute();
    assert_eq!(Process::spawn(&sandbox).hears(), 0);
}

#[test]
fn the_embedder_can_withdraw_the_1_and_its_reason_is_kept() {
    let sandbox = sandbox_with(None);
    sandbox.withdraw("compaction moved a pinned frame");
    assert_eq!(
        why_its_guest_hears_0(&sandbox),
        "compaction moved a pinned frame"
    );
}

#[test]
fn an_experiment_that_cannot_finish_leaves_an_earlier_1() {
    let sandbox = sandbox_with(None);
    (sandbox.kernel().fault).set(Some(Fault::ExperimentCannotStart));
    assert!(sandbox.confirm(&Experiment::default()).is_err());
    assert_eq!(Process::spawn(&sandbox).hears(), 1);
}

#[test]
fn a_lazy_sandbox_runs_the_experiment_once_at_the_first_question() {
    for (fault, answer) in [(None, 1), (Some(Fault::PinIsACopy), 0)] {
        let (kernel, lazy) = (OwnKernel::new(fault), Options::default().lazy());
        let sandbox = Sandbox::with_options(kernel, no_devices(), lazy).unwrap();
        let mut process = Process::spawn(&sandbox);
        let socket = process.socket();
        process.send(socket, pinfork_nldev::Command::GET);
        assert_eq!(sandbox.kernel().experiments.get(), 0);
        assert_eq!([process.hears(), process.hears()], [answer; 2]);
        assert_eq!(sandbox.kernel().experiments.get(), 1);
    }
}
