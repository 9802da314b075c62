//! Help, completions and manual pages.

use pinfork_testkit::{run, scratch};

use crate::pinfork;

fn subcommands() -> Vec<String> {
    let help = run(&mut pinfork(&["--help"])).success();
    let list = help.lines().skip_while(|l| *l != "Commands:").skip(1);
    let names: Vec<String> = list
        .map_while(|line| line.split_whitespace().next().map(String::from))
        .filter(|name| name != "help")
        .collect();
    assert!(names.contains(&"manual".into()), "{help}");
    names
}

#[test]
fn every_command_has_an_example_a_completion_and_a_manual_page() {
    let folder = scratch();
    run(pinfork(&["manual"]).arg(folder.path())).success();
    let scripts = ["bash", "zsh", "fish"].map(|s| run(&mut pinfork(&["completions", s])).success());
    for name in subcommands() {
        let help = run(&mut pinfork(&[&name, "--help"])).success();
        assert!(help.contains("\nExample"), "{help}");
        assert!(scripts.iter().all(|script| script.contains(&name)));
        assert!(folder.path().join(format!("pinfork-{name}.1")).exists());
    }
    let page = run(&mut pinfork(&["manual"])).success();
    assert!(page.contains(".TH pinfork 1"), "{page}");
}
