//! Runs the examples as the programs that they are.

use std::{
    path::{Path, PathBuf},
    process::{Command, Stdio},
    sync::LazyLock,
};

use kube_steady::testing::{Process, Sandbox};

use super::{eventually, soon};

/// Cargo builds the examples only for an unfiltered `cargo test`, and a stale one would prove nothing.
static EXAMPLES: LazyLock<PathBuf> = LazyLock::new(|| {
    let own = std::env::current_exe().unwrap();
    let folder = own.parent().unwrap();
    // A test lies one folder further down than the demo and the soak do.
    let profile = if folder.ends_with("deps") {
        folder.parent().unwrap()
    } else {
        folder
    };
    let mut build = Command::new(env!("CARGO"));
    build
        .args(["build", "--quiet", "--examples"])
        .current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../.."));
    build.args(profile.ends_with("release").then_some("--release"));
    // Build scripts watch these, and would run again.
    for (name, _) in std::env::vars()
        .filter(|(name, _)| name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_"))
    {
        build.env_remove(name);
    }
    assert!(
        build.status().unwrap().success(),
        "the examples do not build"
    );
    profile.join("examples")
});

/// A command line, with none of the user's environment.
#[derive(Clone)]
pub struct Example {
    program: PathBuf,
    vars: Vec<String>,
    /// The command that starts the program, if any.
    launcher: Vec<String>,
    args: Vec<String>,
    may_share_a_server: bool,
}

#[derive(Debug)]
pub struct Output {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Output {
    #[track_caller]
    pub fn expect_code(self, code: i32) -> Self {
        assert!(
            self.code == Some(code) && !self.stderr.contains("panicked"),
            "{:?}\n{}\n{}",
            self.code,
            self.stdout,
            self.stderr
        );
        self
    }
}

impl Example {
    pub fn new(name: &str) -> Self {
        Self {
            program: EXAMPLES.join(name),
            vars: Vec::new(),
            launcher: Vec::new(),
            args: Vec::new(),
            may_share_a_server: [
                "app_operator",
                "consul_tokens",
                "fdb_config",
                "propagate_rbac",
            ]
            .contains(&name),
        }
    }

    pub fn kubeconfig(self, path: &Path) -> Self {
        self.var("KUBECONFIG", path.to_str().unwrap())
    }

    pub fn var(mut self, name: &str, value: &str) -> Self {
        self.vars.push(format!("{name}={value}"));
        self
    }

    pub fn args(mut self, args: &[&str]) -> Self {
        self.args.extend(args.iter().map(|arg| arg.to_string()));
        self
    }

    pub fn max_open_files(self, limit: usize) -> Self {
        self.ulimit("-n", limit)
    }

    pub fn soft_max_open_files(self, limit: usize) -> Self {
        self.ulimit("-Sn", limit)
    }

    fn ulimit(mut self, flags: &str, limit: usize) -> Self {
        let script = format!(r#"ulimit {flags} {limit} && exec "$0" "$@""#);
        self.launcher = vec!["/bin/sh".into(), "-c".into(), script];
        self
    }

    /// Leaves the program its default Lease.
    pub fn default_lease(mut self) -> Self {
        self.may_share_a_server = false;
        self
    }

    fn line(&self) -> Vec<String> {
        // Tests that share a server would otherwise wait for each other's Lease.
        let names_a_lease = self.args.iter().any(|it| it == "--lease");
        let no_lease = (self.may_share_a_server && !names_a_lease).then(|| "--no-lease".to_owned());
        [
            &self.vars[..],
            &self.launcher,
            &[self.program.to_str().unwrap().into()],
            no_lease.as_slice(),
            &self.args,
        ]
        .concat()
    }

    pub async fn output(&self) -> Output {
        let home = Sandbox::new().unwrap();
        let mut command = tokio::process::Command::new(Sandbox::program("env").unwrap());
        command
            .args(self.line())
            .env_clear()
            .env("HOME", home.path())
            .stdin(Stdio::null())
            .kill_on_drop(true);
        let output = soon(command.output()).await.unwrap();
        let text = |bytes: Vec<u8>| String::from_utf8(bytes).unwrap();
        Output {
            code: output.status.code(),
            stdout: text(output.stdout),
            stderr: text(output.stderr),
        }
    }

    pub fn spawn(&self) -> Running {
        Running(Sandbox::new().unwrap().spawn("env", self.line()).unwrap())
    }
}

/// Killed on drop.
pub struct Running(pub Process);

impl Running {
    pub fn signal(&self, name: &str) {
        let script = format!("kill -s {name} {}", self.0.id());
        assert!(
            Command::new("/bin/sh")
                .args(["-c", &script])
                .status()
                .unwrap()
                .success()
        );
    }

    pub async fn logs(&self, text: &str) {
        eventually(&format!("it logs {text:?}"), async || {
            self.0.log().contains(text) || self.0.status().is_some()
        })
        .await;
        assert!(
            self.0.log().contains(text),
            "it ended without logging {text:?}:\n{}",
            self.0.log()
        );
    }

    pub async fn exit_code(&self) -> Option<i32> {
        eventually("it exits", async || self.0.status().is_some()).await;
        self.0.status().unwrap().code()
    }

    /// Sends SIGTERM, and expects a clean exit.
    pub async fn terminate(&self) {
        self.signal("TERM");
        assert!(
            self.exit_code().await == Some(0) && !self.0.log().contains("panicked"),
            "{}",
            self.0.log()
        );
    }

    /// The URL of its probes, if it was started with `--probes 127.0.0.1:0`.
    pub async fn probes(&self) -> String {
        const MARKER: &str = "serving probes address=";
        self.logs(MARKER).await;
        format!(
            "http://{}",
            self.0
                .log()
                .split_once(MARKER)
                .unwrap()
                .1
                .lines()
                .next()
                .unwrap()
        )
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let log = self.0.log();
            eprintln!(
                "the end of the example's log:\n{}",
                &log[log.ceil_char_boundary(log.len().saturating_sub(6000))..]
            );
        }
    }
}

/// `kubectl apply -f -`.
pub async fn kubectl_apply(kubeconfig: &Path, yaml: &str) {
    use tokio::io::AsyncWriteExt;
    let home = Sandbox::new().unwrap();
    let mut command = tokio::process::Command::new(Sandbox::program("kubectl").unwrap());
    command
        .args(["apply", "-f", "-", "--kubeconfig"])
        .arg(kubeconfig)
        .env("HOME", home.path());
    let mut child = command
        .stdin(Stdio::piped())
        .stdout(Stdio::null())
        .kill_on_drop(true)
        .spawn()
        .unwrap();
    child
        .stdin
        .take()
        .unwrap()
        .write_all(yaml.as_bytes())
        .await
        .unwrap();
    assert!(
        soon(child.wait()).await.unwrap().success(),
        "kubectl refuses:\n{yaml}"
    );
}
