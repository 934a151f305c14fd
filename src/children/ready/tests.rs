use serde_json::json;

use super::*;

fn verdict(object: &Value) -> ChildReadiness {
    let api_version = object["apiVersion"].as_str().unwrap();
    let group = api_version.split_once('/').map_or("", |(group, _)| group);
    health(
        &Endpoint::new(group, "v1", "", object["kind"].as_str().unwrap()),
        object,
    )
    .verdict
}

fn word(verdict: &ChildReadiness) -> &'static str {
    match verdict {
        ChildReadiness::Ready => "ready",
        ChildReadiness::Waiting(_) => "waiting",
        ChildReadiness::Failed(_) => "failed",
        ChildReadiness::NoStatus => "no status",
    }
}

#[test]
fn each_kind_has_its_own_rule() {
    let rules = include_str!("rules.jsonl");
    for line in rules.lines() {
        let (expected, api_version, kind, spec, status): (String, String, String, Value, Value) =
            serde_json::from_str(line).unwrap();
        let object = json!({"apiVersion": api_version, "kind": kind, "metadata": {"generation": 2}, "spec": spec, "status": status});
        assert_eq!(word(&verdict(&object)), expected, "{line}");
    }
}

/// Each line of the files in `VERDICTS` is an object with the annotations `corpus/source` and `corpus/verdict`.
#[test]
#[ignore = "needs a folder of other tools' fixtures, in VERDICTS"]
fn print_the_verdicts_that_differ_from_other_tools() {
    let mut count = 0;
    for file in std::fs::read_dir(std::env::var("VERDICTS").unwrap()).unwrap() {
        let text = std::fs::read_to_string(file.unwrap().path()).unwrap();
        for object in text
            .lines()
            .filter_map(|line| serde_json::from_str::<Value>(line).ok())
        {
            let annotations = &object["metadata"]["annotations"];
            let theirs = match annotations["corpus/verdict"].as_str().unwrap() {
                "Current" | "Healthy" => "ready",
                "Failed" | "Degraded" => "failed",
                _ => "waiting",
            };
            count += 1;
            let ours = verdict(&object);
            if word(&ours) != theirs {
                println!(
                    "{} is {theirs}; here {ours:?}",
                    annotations["corpus/source"]
                );
            }
        }
    }
    assert!(count > 0);
}
