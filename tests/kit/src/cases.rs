//! Commands that a script ran inside the VM, so that many tests can share one boot.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use crate::Ran;

/// Each case that left `NAME.out`, `NAME.err` and `NAME.status` in `folder`, by name.
pub fn recorded_cases(folder: &Path) -> BTreeMap<String, Ran> {
    let mut cases = BTreeMap::new();
    for entry in fs::read_dir(folder).expect("the folder of results") {
        let path = entry.expect("its entries").path();
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let Some(name) = name.strip_suffix(".status") else {
            continue;
        };
        let read = |extension| fs::read_to_string(path.with_extension(extension)).expect(name);
        let ran = Ran {
            status: read("status").trim().parse().expect(name),
            stdout: read("out"),
            stderr: read("err"),
        };
        cases.insert(name.to_owned(), ran);
    }
    cases
}
