//! Imports point one way: a module uses only those that come before it here.

use std::path::{Path, PathBuf};

const LIBRARY: &str = "random clock key verdict refused meter secrecy tls document request policy store queues \
    limiter tally controller snapshot plan node ledger ticket decision admission engine admin envoy metrics http \
    attribute client simulation";
const BINARY: &str = "text log_throttle json_lines net draft import policy_source simulation monitor kubernetes \
    server logs replay frontends commands";

struct SourceFile {
    path: PathBuf,
    module: String,
    /// Without comments and unit tests.
    code: String,
}

fn read_sources(root: &Path, folder: &Path, files: &mut Vec<SourceFile>) {
    for entry in folder.read_dir().unwrap() {
        let path = entry.unwrap().path();
        if path.is_dir() {
            read_sources(root, &path, files);
        } else if path.extension().is_some_and(|extension| extension == "rs")
            && !path.ends_with("tests.rs")
        {
            let top = Path::new(path.strip_prefix(root).unwrap().iter().next().unwrap());
            let text = std::fs::read_to_string(&path).unwrap();
            let lines = text.split("#[cfg(test)]\nmod tests {").next().unwrap().lines();
            let code = lines
                .filter(|line| !line.trim_start().starts_with("//"))
                .collect::<Vec<_>>()
                .join("\n");
            files.push(SourceFile {
                module: top.file_stem().unwrap().to_str().unwrap().into(),
                code,
                path,
            });
        }
    }
}

fn sources(package: &str) -> Vec<SourceFile> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(package).join("src");
    let mut files = Vec::new();
    read_sources(&root, &root, &mut files);
    files.retain(|file| !["lib", "main"].contains(&&*file.module));
    files
}

fn first_word(text: &str) -> &str {
    text.trim_start()
        .split(|letter: char| !letter.is_alphanumeric() && letter != '_')
        .next()
        .unwrap()
}

/// The names that follow `crate::`, alone or in a list.
fn names_from_the_root(code: &str) -> Vec<&str> {
    let mut names = Vec::new();
    for path in code.split("crate::").skip(1) {
        names.push(first_word(path));
        let mut depth = 0;
        for (at, letter) in path.char_indices() {
            depth += i32::from(letter == '{') - i32::from(letter == '}');
            if depth == 0 {
                break;
            }
            if depth == 1 && matches!(letter, '{' | ',') {
                names.push(first_word(&path[at + 1..]));
            }
        }
    }
    names
}

fn upward_imports(package: &str, layers: &str) -> Vec<String> {
    let files = sources(package);
    let rank = |module: &str| layers.split_whitespace().position(|layer| layer == module);
    // The root exports some items of its modules under their bare names.
    let home = |name: &str| {
        let definitions = ["struct", "enum"].map(|kind| format!("\npub {kind} {name}"));
        let defines = |file: &&SourceFile| {
            let mut places =
                definitions.iter().flat_map(|definition| file.code.split(definition).skip(1));
            places.any(|rest| rest.starts_with([' ', '(', '<']))
        };
        files.iter().filter(defines).filter_map(|file| rank(&file.module)).min()
    };
    let mut found = Vec::new();
    for file in &files {
        let own = rank(&file.module)
            .unwrap_or_else(|| panic!("give `{}` its place in the layers", file.module));
        for name in names_from_the_root(&file.code) {
            if rank(name).or_else(|| home(name)) > Some(own) {
                found.push(format!("{} uses {name}", file.path.display()));
            }
        }
    }
    found
}

#[test]
fn no_module_uses_one_above_it() {
    assert_eq!(upward_imports("tidegate", LIBRARY), [""; 0]);
    assert_eq!(upward_imports("tidegate-cli", BINARY), [""; 0]);
    let swapped = LIBRARY.replace("decision admission", "admission decision");
    assert!(!upward_imports("tidegate", &swapped).is_empty(), "the check itself works");
}

#[test]
fn only_the_store_and_the_builder_know_whether_there_is_redis() {
    for file in sources("tidegate") {
        let may_know = file.module == "store" || file.path.ends_with("engine/builder.rs");
        assert!(may_know || !file.code.contains("feature = \"redis\""), "{}", file.path.display());
    }
}
