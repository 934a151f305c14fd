//! The program, as a user runs it.

use std::{fs, path::Path, process::Command};

use tempfile::TempDir;

const SETTINGS: &str = "{apiVersion: v1, kind: ConfigMap, metadata: {name: settings}}";

struct Output {
    code: Option<i32>,
    stdout: String,
    stderr: String,
}

impl Output {
    #[track_caller]
    fn of(command: &mut Command, code: i32) -> Self {
        let output = command.output().unwrap();
        let output = Self {
            code: output.status.code(),
            stdout: String::from_utf8(output.stdout).unwrap(),
            stderr: String::from_utf8(output.stderr).unwrap(),
        };
        assert_eq!(
            output.code,
            Some(code),
            "{}\n{}",
            output.stderr,
            output.stdout
        );
        output
    }
}

fn folder(files: &[(&str, &str)]) -> TempDir {
    let folder = TempDir::new().unwrap();
    for (name, text) in files {
        fs::write(folder.path().join(name), text).unwrap();
    }
    folder
}

fn explore(steps: &Path, options: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_kube-steady-explore"));
    command
        .arg("--steps")
        .arg(steps)
        .args(options.split_whitespace());
    command
}

fn replica_set(replicas: usize) -> String {
    format!(
        "apiVersion: apps/v1
kind: ReplicaSet
metadata: {{name: web}}
spec:
  replicas: {replicas}
  selector: {{matchLabels: {{app: web}}}}
  template:
    metadata: {{labels: {{app: web}}}}
    spec: {{containers: [{{name: web, image: web}}]}}"
    )
}

#[test]
fn the_real_replica_set_controller_survives_being_killed_and_a_lagging_watch() {
    // The files are as Windows saves them, and sort by their numbers.
    let first = format!("\u{feff}{}", replica_set(2).replace('\n', "\r\n"));
    let steps = folder(&[
        ("9-create.yaml", &first),
        ("10-scale.YML", &replica_set(1)),
        ("11-delete.yaml", &replica_set(1)),
        ("notes.txt", "not a step"),
    ]);
    let manager = "kube-controller-manager --kubeconfig=$KUBECONFIG --secure-port=0 \
                   --leader-elect=false --controllers=replicaset-controller";
    let options = format!("--no-nodes --disruptions crashafter,lag --sample 6 -- {manager}");
    let output = Output::of(&mut explore(steps.path(), &options), 0);
    for line in [
        "step 3: delete ",
        "] passed: CrashAfter at ",
        "] passed: Lag at watch ",
    ] {
        assert!(output.stderr.contains(line), "{}", output.stderr);
    }
    assert!(output.stdout.contains(" passed; "), "{}", output.stdout);
}

/// How an operator in shell sends a request.
const PRELUDE: &str = r#"
    server=$(grep -o 'https://127.0.0.1:[0-9]*' "$KUBECONFIG")
    token=$(grep -o 'token-[0-9a-f-]*' "$KUBECONFIG")
    authority=$(grep -o '/[^"]*\.crt' "$KUBECONFIG")
    maps=$server/api/v1/namespaces/$1/configmaps
    request() { curl -sS --noproxy '*' --cacert "$authority" -o /dev/null -w '%{http_code}' "$@"; }
    send() { request -H "Authorization: Bearer $token" -H 'Content-Type: application/json' "$@"; }"#;

/// Explores `script` through one step, in a folder that is also its working directory.
fn explore_script(script: &str, options: &str, code: i32) -> (TempDir, Output) {
    let script = format!("{PRELUDE}\n{script}");
    let steps = folder(&[("1.yaml", SETTINGS), ("operator.sh", &script)]);
    let options = format!("--no-nodes {options} -- sh operator.sh $NAMESPACE");
    let output = Output::of(explore(steps.path(), &options).current_dir(&steps), code);
    (steps, output)
}

#[test]
fn an_operator_that_can_never_start_again_is_a_finding() {
    let script = r#"
        [ "$(send -d '{"metadata": {"name": "lock"}}' "$maps")" = 201 ] || { echo 'it is locked'; exit 1; }
        send "$maps?watch=true""#;
    let (_, found) = explore_script(script, "--disruptions crashafter", 1);
    for part in ["the operator keeps exiting", "it is locked"] {
        assert!(found.stdout.contains(part), "{}", found.stdout);
    }
}

#[test]
fn no_fault_is_spent_on_discovery_and_an_operator_that_writes_nothing_is_pointed_out() {
    let script = r#"send "$server/version"; send "$server/apis"; send "$maps?watch=true""#;
    let (_, output) = explore_script(script, "--disruptions crash,servererror", 0);
    assert!(!output.stderr.contains(" get /"), "{}", output.stderr);
    assert!(
        output.stdout.contains("the operator wrote nothing"),
        "{}",
        output.stdout
    );
}

#[test]
fn a_program_in_a_process_group_of_its_own_ends_with_the_operator() {
    let script = r#"
        timeout 300 sh -c 'echo $$ >>pids; exec sleep 300' &
        send "$maps?watch=true""#;
    let (steps, _) = explore_script(script, "--disruptions servererror", 0);
    let pids = fs::read_to_string(steps.path().join("pids")).unwrap();
    assert!(!pids.is_empty());
    // The command line of a process that has ended is empty or gone.
    let runs = |pid: &str| fs::read(format!("/proc/{pid}/cmdline")).is_ok_and(|it| !it.is_empty());
    let started = std::time::Instant::now();
    while pids.lines().any(runs) {
        assert!(
            started.elapsed().as_secs() < 20,
            "one of these still runs: {pids}"
        );
        std::thread::yield_now();
    }
}

#[test]
fn a_program_that_goes_missing_half_way_is_no_finding() {
    // The second clean run is the last one to start.
    let script = format!(
        "#!/bin/sh\n{PRELUDE}\n[ -e started ] && rm \"$0\"; touch started; send \"$maps?watch=true\""
    );
    let steps = folder(&[("1.yaml", SETTINGS), ("operator", &script)]);
    Output::of(
        Command::new("chmod")
            .args(["+x", "operator"])
            .current_dir(&steps),
        0,
    );
    let mut command = explore(steps.path(), "--no-nodes -- ./operator $NAMESPACE");
    let output = Output::of(command.current_dir(&steps), 2);
    assert!(
        output.stderr.contains("no such program"),
        "{}",
        output.stderr
    );
}

#[test]
fn a_finding_in_a_shell_script_exits_with_1_and_its_command_replays_it() {
    // It makes two ConfigMaps, and takes the first for a sign that both are there.
    let script = r#"
        [ "$(request "$maps")" = 401 ] || { echo 'the proxy needs no token'; exit 1; }
        if [ "$(send "$maps/first")" = 404 ]; then
            for name in first "$SECOND"; do send -d "{\"metadata\": {\"name\": \"$name\"}}" "$maps"; done
        fi"#;
    let (steps, found) = explore_script(
        script,
        "--disruptions crash --patience 4 --env SECOND=second",
        1,
    );
    let finding = "- configmaps second in $NAMESPACE\n  request: create configmaps (number 2 ";
    assert!(found.stdout.contains(finding), "{}", found.stdout);

    let (_, replay) = found.stdout.split_once("To replay:").unwrap();
    let again = Output::of(
        Command::new("sh").args(["-c", replay]).current_dir(&steps),
        1,
    );
    assert!(again.stdout.contains(finding), "{}", again.stdout);
    assert!(
        again.stderr.contains("[1/1] FAILED: Crash"),
        "{}",
        again.stderr
    );
}

#[test]
fn what_keeps_it_from_exploring_exits_with_2_and_names_the_cause() {
    let steps = folder(&[("1.yaml", SETTINGS)]);
    let empty = folder(&[]);
    for (steps, options, cause) in [
        (empty.path(), "-- true", "has no .yaml"),
        (Path::new("absent"), "-- true", "cannot read absent"),
        (steps.path(), "--disruptions flood -- true", "use one of"),
        (steps.path(), "--quiet 0 -- true", "above 0"),
        (steps.path(), "--no-nodes -- ls absent-file", "absent-file"),
    ] {
        let output = Output::of(&mut explore(steps, options), 2);
        assert!(output.stderr.contains(cause), "{}", output.stderr);
    }
}
