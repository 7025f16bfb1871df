//! What the manual and the schema say is what the binary does.

use std::{fs, path::PathBuf};

use serde_json::Value;

use crate::support::{Folder, repository};

fn files_in(folder: &str, extension: &str) -> impl Iterator<Item = PathBuf> {
    let files = fs::read_dir(repository().join(folder)).unwrap().map(|entry| entry.unwrap().path());
    files.filter(move |path| path.extension().is_some_and(|found| found == extension))
}

fn pages() -> impl Iterator<Item = (PathBuf, String)> {
    files_in("", "md")
        .chain(files_in("docs", "md"))
        .map(|path| (path.clone(), fs::read_to_string(path).unwrap()))
}

/// Every policy and test file that the manual shows.
fn yaml_blocks() -> Vec<String> {
    let blocks = |(_, page): (_, String)| {
        page.split("```yaml\n")
            .skip(1)
            .map(|rest| rest.split("```").next().unwrap().to_owned())
            .collect::<Vec<_>>()
    };
    // What a Kubernetes resource holds is a policy too.
    let policy = |block: String| match block.starts_with("apiVersion") {
        true => serde_saphyr::from_str::<Value>(&block).unwrap()["spec"].to_string(),
        false => block,
    };
    pages().flat_map(blocks).map(policy).collect()
}

fn is_test_file(yaml: &str) -> bool {
    yaml.contains("steps:")
}

#[tokio::test]
async fn every_policy_in_the_manual_is_valid_and_every_test_passes() {
    let blocks = yaml_blocks();
    assert!(blocks.len() > 5);
    for block in blocks {
        let folder = Folder::with(&[("block.yaml", &block), ("api-keys.csv", "k-1,ann")]);
        let command = if is_test_file(&block) { "test" } else { "check" };
        let (code, output) = folder.run(&format!("JWT_SECRET=secret {command} block.yaml")).await;
        assert!(code == 0 && !output.contains("warning"), "{block}\n{output}");
    }
}

#[test]
fn every_link_in_the_manual_leads_somewhere() {
    for (path, page) in pages() {
        let targets = page.split("](").skip(1).map(|rest| rest.split([')', '#']).next().unwrap());
        for target in targets.filter(|target| !target.contains("://")) {
            assert!(path.parent().unwrap().join(target).exists(), "{}: {target}", path.display());
        }
    }
}

#[tokio::test]
async fn every_flag_of_serve_is_in_the_manual() {
    let manual: String = pages().map(|(_, page)| page).collect();
    let (_, help) = Folder::with(&[]).run("serve --help").await;
    for flag in help
        .lines()
        .filter_map(|line| line.split_whitespace().next())
        .filter(|word| word.starts_with("--"))
    {
        assert!(manual.contains(&format!("`{}", flag.trim_end_matches(['.', ',']))), "{flag}");
    }
}

#[tokio::test]
async fn the_schema_is_current_accepts_our_policies_and_catches_typos() {
    let (_, generated) = Folder::with(&[]).run("schema").await;
    let committed = fs::read_to_string(repository().join("docs/policy.schema.json")).unwrap();
    assert!(generated == committed, "run: cargo run -- schema > docs/policy.schema.json");

    let schema = jsonschema::validator_for(&serde_json::from_str(&generated).unwrap()).unwrap();
    let validate = |yaml: &str| {
        schema
            .validate(&serde_saphyr::from_str::<Value>(yaml).unwrap())
            .map_err(|error| error.to_string())
    };
    let examples = files_in("examples", "yaml").map(|path| fs::read_to_string(path).unwrap());
    for policy in examples.chain(yaml_blocks()).filter(|yaml| !is_test_file(yaml)) {
        assert_eq!(validate(&policy), Ok(()), "{policy}");
    }
    for limit in [
        "{rate: 1/s}",
        "{name: a, rate: 1/s, brust: 1}",
        "{name: a, rate: 1/s, algorithm: gcra}",
        "{name: a, rate: 5}",
    ] {
        assert!(validate(&format!("limits: [{limit}]")).is_err(), "{limit}");
    }
}
