//! A merge changes nothing but the trapped calls that the base permits.

use std::cell::Cell;
use std::{env, fs};

use pinfork_seccomp::oci::Profile;
use pinfork_testkit::{Need, require};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{Config, RngAlgorithm, TestRng, TestRunner};
use serde_json::{Value, json};

use crate::libseccomp::{Compiler, I386, Program, X86_64};
use crate::model::{Filter, NOTIFY, OPERATORS, keeps_promise, permits};
use crate::traps::{TRAPS, all_calls, is_trapped};

pub(crate) const SOCKET: &str = "/run/agent.sock";
pub(crate) const CAPS: [&[&str]; 2] = [&[], &["CAP_AUDIT_WRITE"]];
const I386_SOCKETCALL: u32 = 102;
/// Those that also have numbers of their own there, from 359 on.
const I386_SOCKET_CALLS: &str = "socket socketpair bind connect listen accept4 getsockopt \
    setsockopt getsockname getpeername sendto sendmsg recvfrom recvmsg shutdown";
/// On and beside the constants of the traps and of real profiles.
const EDGES: [u64; 30] = [
    0,
    1,
    2,
    3,
    8,
    9,
    10,
    11,
    12,
    13,
    15,
    16,
    17,
    20,
    21,
    40,
    64,
    247,
    248,
    255,
    256,
    270,
    959,
    960,
    1023,
    1024,
    1984,
    // Formats 1 and 2 trapped these.
    1000,
    (1 << 20) - 32,
    1 << 30,
];

fn arguments() -> impl Strategy<Value = [u64; 6]> {
    let low = prop_oneof![
        6 => select(&[0, 9, 12, 16, 20, 248, 270, 1000][..]),
        6 => select(&EDGES[..]),
        1 => any::<u32>().prop_map(u64::from),
    ];
    let high = prop_oneof![14 => Just(0), 1 => select(&[1_u64, 0x100, 0xffff_ffff][..])];
    proptest::array::uniform6((low, high).prop_map(|(low, high)| low | high << 32))
}

fn condition() -> impl Strategy<Value = Value> {
    let masks = select(&[0xf, 0x800, 0xffff_ffe0, 0xffff_ffff, u64::MAX][..]);
    let value = prop_oneof![select(&[9, 16, 20][..]), select(&EDGES[..])];
    (0..3, select(&OPERATORS[..]), value, masks).prop_map(|(index, op, value, mask)| match op {
        "MASKED_EQ" => {
            json!({"index": index, "op": "SCMP_CMP_MASKED_EQ", "value": mask, "valueTwo": value})
        }
        _ => json!({"index": index, "op": format!("SCMP_CMP_{op}"), "value": value}),
    })
}

fn rule() -> impl Strategy<Value = Value> {
    let calls = &[
        "socket",
        "socket",
        "bind",
        "recvmsg",
        "getsockname",
        "setsockopt",
        "socketcall",
        "recvfrom",
        "sendmsg",
    ];
    let guards = prop_oneof![
        5 => Just(json!({})),
        1 => Just(json!({"includes": {"caps": ["CAP_AUDIT_WRITE"]}})),
        1 => Just(json!({"excludes": {"caps": ["CAP_AUDIT_WRITE"]}})),
    ];
    let actions = select(&["ALLOW", "ALLOW", "ALLOW", "ERRNO", "ERRNO", "LOG", "KILL"][..]);
    (
        vec(select(&calls[..]), 1..3),
        actions,
        vec(condition(), 0..3),
        guards,
    )
        .prop_map(|(names, action, args, mut rule)| {
            rule["names"] = json!(names);
            rule["action"] = json!(format!("SCMP_ACT_{action}"));
            rule["args"] = json!(args);
            rule
        })
}

pub(crate) fn base() -> impl Strategy<Value = Value> {
    let defaults = select(&[("ALLOW", 0), ("ERRNO", 1), ("ERRNO", 38), ("LOG", 0)][..]);
    (defaults, any::<bool>(), vec(rule(), 0..6)).prop_map(|((action, errno), i386, mut rules)| {
        // libseccomp forgets to load the call's number unless some native call has a rule with no
        // conditions. Every profile that can start a program has one.
        rules.push(json!({"names": ["exit_group"], "action": "SCMP_ACT_TRAP"}));
        let all = ["SCMP_ARCH_X86_64", "SCMP_ARCH_X86", "SCMP_ARCH_X32"];
        json!({
            "defaultAction": format!("SCMP_ACT_{action}"),
            "defaultErrnoRet": (errno != 0).then_some(errno),
            "architectures": all[..if i386 { 3 } else { 1 }],
            "syscalls": rules,
        })
    })
}

/// Seeded. `PROPTEST_CASES` asks for a longer run.
pub(crate) fn runner(cases: u32) -> TestRunner {
    let cases: u32 = env::var("PROPTEST_CASES").map_or(cases, |n| n.parse().unwrap());
    let config = Config {
        cases,
        failure_persistence: None,
        ..Config::default()
    };
    TestRunner::new_with_rng(config, TestRng::deterministic_rng(RngAlgorithm::ChaCha))
}

pub(crate) fn samples(count: usize) -> Vec<[u64; 6]> {
    let tree = vec(arguments(), count).new_tree(&mut runner(1)).unwrap();
    proptest::strategy::ValueTree::current(&tree)
}

/// The merged profile, unless the base is refused. Checks that a second merge changes nothing.
pub(crate) fn merge(base: &Value) -> Option<Value> {
    let merged = Profile::from_json(base.to_string().as_bytes())
        .unwrap()
        .merge(SOCKET)
        .ok()?;
    let reread = Profile::from_json(merged.to_string().as_bytes()).unwrap();
    assert!(
        reread.merge(SOCKET) == Ok(merged.clone()),
        "a second merge changes {base}"
    );
    Some(serde_json::from_str(&merged.to_string()).unwrap())
}

/// Beyond the promise: just the trapped calls notify, and all of them that have 32-bit arguments.
fn is_right(call: &str, arguments: [u64; 6], before: &[u32], after: &[u32]) -> bool {
    let (trapped, narrow) = (
        is_trapped(call, arguments),
        arguments.iter().all(|a| a >> 32 == 0),
    );
    let must_notify = trapped && narrow && before.iter().all(|&action| permits(action));
    keeps_promise(before, after)
        && (trapped || !after.contains(&NOTIFY))
        && (!must_notify || after == [NOTIFY])
}

/// The calls that `filter` has rules for, and a trapped one that it may leave alone.
fn calls(filter: &Filter) -> Vec<(&'static str, u32)> {
    let named = |name: &str| name == "connect" || filter.rules.iter().any(|rule| rule.call == name);
    all_calls().filter(|call| named(call.0)).collect()
}

/// Holds the two real programs to the promise. `None` where libseccomp mishandles the base itself.
pub(crate) fn compare_compiled(
    compiler: &Compiler,
    base: &Filter,
    merged: &Filter,
    samples: &[[u64; 6]],
) -> Option<(Program, Program)> {
    let before: Program = compiler.compile(base).ok()?;
    let calls: Vec<(&str, u32)> = calls(base);
    let i386_calls = || I386_SOCKET_CALLS.split(' ').zip(359..);
    let as_written = |arch: u32, (call, number): (&str, u32), arguments: [u64; 6]| {
        (base.actions(call, arguments)).contains(&before.run(arch, number, arguments))
    };
    for &arguments in samples {
        let narrow: [u64; 6] = arguments.map(|argument| argument & 0xffff_ffff);
        calls
            .iter()
            .all(|&call| as_written(X86_64, call, arguments))
            .then_some(())?;
        let has_i386: bool = base.architectures.iter().any(|name| name == "x86");
        i386_calls()
            .all(|call| !has_i386 || as_written(I386, call, narrow))
            .then_some(())?;
    }
    let after: Program = compiler
        .compile(merged)
        .expect("libseccomp takes the merged profile");
    for &arguments in samples {
        let both = |arch: u32, number: u32, arguments: [u64; 6]| {
            [&before, &after].map(|program| [program.run(arch, number, arguments)])
        };
        for &(call, number) in &calls {
            let [was, is] = both(X86_64, number, arguments);
            assert!(
                is_right(call, arguments, &was, &is),
                "{call}{arguments:x?}: {was:x?} to {is:x?}"
            );
        }
        let narrow: [u64; 6] = arguments.map(|argument| argument & 0xffff_ffff);
        let direct = i386_calls().map(|(_, number)| (number, narrow));
        let [_, b, c, d, e, f] = narrow;
        let multiplexed = (1..=20).map(|call| (I386_SOCKETCALL, [call, b, c, d, e, f]));
        for (number, arguments) in direct.chain(multiplexed) {
            let [was, is] = both(I386, number, arguments);
            assert!(
                keeps_promise(&was, &is),
                "i386 {number}{arguments:x?}: {was:x?} to {is:x?}"
            );
        }
    }
    Some((before, after))
}

#[test]
fn denied_stays_denied_and_allowed_stays_allowed() {
    let (samples, merges) = (samples(150), Cell::new(0));
    let result = runner(300).run(&base(), |base| {
        let Some(merged) = merge(&base) else {
            return Ok(());
        };
        merges.set(merges.get() + 1);
        for caps in CAPS {
            let (before, after) = (Filter::new(&base, caps), Filter::new(&merged, caps));
            for call in calls(&before)
                .into_iter()
                .map(|c| c.0)
                .chain(["socketcall"])
            {
                for &arguments in &samples {
                    let (was, is) = (
                        before.actions(call, arguments),
                        after.actions(call, arguments),
                    );
                    prop_assert!(
                        is_right(call, arguments, &was, &is),
                        "{call}{arguments:x?} in {base}"
                    );
                }
            }
        }
        Ok(())
    });
    result.unwrap();
    assert!(merges.get() > 80, "only {} bases were merged", merges.get());
}

#[test]
fn the_real_libseccomp_agrees() {
    require!(Need::Package("libseccomp-dev"));
    let (compiler, samples, compared) = (Compiler::new(), samples(120), Cell::new(0));
    let result = runner(300).run(&(base(), select(&CAPS[..])), |(base, caps)| {
        let Some(merged) = merge(&base) else {
            return Ok(());
        };
        let (before, after) = (Filter::new(&base, caps), Filter::new(&merged, caps));
        let programs = compare_compiled(&compiler, &before, &after, &samples);
        compared.set(compared.get() + usize::from(programs.is_some()));
        Ok(())
    });
    if let Err(proptest::test_runner::TestError::Fail(why, (base, caps))) = result {
        panic!("{why}\n{base}\n{caps:?}");
    }
    println!("{} bases compared", compared.get());
    assert!(
        compared.get() > 70,
        "only {} bases were compared",
        compared.get()
    );
}

/// `SECCOMP_PROFILE=path` checks another real profile, such as Docker's, in place of podman's.
#[test]
fn a_real_profile_keeps_its_meaning_for_every_call() {
    require!(
        Need::Package("libseccomp-dev"),
        Need::Package("golang-github-containers-common")
    );
    let path = env::var("SECCOMP_PROFILE").unwrap_or("/usr/share/containers/seccomp.json".into());
    let base: Value = serde_json::from_slice(&fs::read(path).unwrap()).unwrap();
    let merged: Value = merge(&base).expect("it can be merged");
    let (compiler, samples) = (Compiler::new(), samples(400));
    for caps in CAPS {
        let (before, after) = (Filter::new(&base, caps), Filter::new(&merged, caps));
        let (before, after) = compare_compiled(&compiler, &before, &after, &samples).unwrap();
        println!("{} instructions become {}", before.len(), after.len());
        assert!(after.len() <= 4096, "the kernel would refuse it");
        let x32 = (0..550).map(|number| (X86_64, 0x4000_0000 | number));
        let others = [X86_64, I386]
            .into_iter()
            .flat_map(|a| (0..470).map(move |n| (a, n)));
        for (arch, number) in others.chain(x32) {
            for &arguments in &samples[..8] {
                let [was, is] = [&before, &after].map(|p| [p.run(arch, number, arguments)]);
                assert!(keeps_promise(&was, &is), "{arch:#x} {number}{arguments:x?}");
            }
        }
        for (call, number, arguments) in TRAPS {
            assert_eq!(after.run(X86_64, number, arguments), NOTIFY, "{call}");
        }
    }
}
