//! A temporary folder and child processes that cannot outlive the test process.
//!
//! Destructors do not run for statics, on abort or on SIGKILL. So each thing is watched by a small
//! shell that reads a pipe from this process, and cleans up when the pipe closes.

use std::{
    env,
    ffi::OsStr,
    fs,
    io::Write,
    net::TcpListener,
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    sync::{
        Arc, LazyLock,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
};

use parking_lot::Mutex;

use super::{failed_to, random_name};
use crate::{Error, ErrorKind, Result};

/// Becomes the program, so that it keeps the pid. A line on the pipe dismisses the watcher.
const SUPERVISOR: &str = r#"exec 3<&0; (read -r _ <&3 || kill -9 $$) & exec "$@" </dev/null 3<&-"#;

/// A server that is being killed may still write a file, so it tries more than once.
const JANITOR: &str = r#"read -r _; for _ in 1 2 3 4 5; do rm -rf -- "$1" && break; sleep 1; done"#;

/// A private temporary folder, in which to run servers. It is removed when the last clone and the
/// last of its [`Process`]es are dropped, or when this process ends in any way.
#[derive(Clone, Debug)]
pub struct Sandbox(Arc<Folder>);

#[derive(Debug)]
struct Folder {
    path: PathBuf,
    janitor: Child,
}

impl Drop for Folder {
    fn drop(&mut self) {
        // Waiting closes the pipe first.
        drop(self.janitor.wait());
    }
}

impl Sandbox {
    /// Makes the folder.
    ///
    /// # Errors
    ///
    /// If the folder cannot be made, or there is no `sh`.
    pub fn new() -> Result<Self> {
        let path = env::temp_dir().join(random_name("kube-steady"));
        let janitor = shell(JANITOR)
            .arg(&path)
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn()
            .map_err(failed_to("start sh"))?;
        let sandbox = Self(Arc::new(Folder { path, janitor }));
        let mut builder = fs::DirBuilder::new();
        #[cfg(unix)]
        std::os::unix::fs::DirBuilderExt::mode(&mut builder, 0o700);
        builder
            .create(sandbox.path())
            .map_err(failed_to("make a temporary folder"))?;
        Ok(sandbox)
    }

    /// The folder.
    pub fn path(&self) -> &Path {
        &self.0.path
    }

    /// Finds a program in `KUBEBUILDER_ASSETS`, then on `PATH`, then where `scripts/install-servers`
    /// puts it: `bin` in `KUBE_STEADY_SERVERS`, by default `kube-steady` in the user's cache folder.
    ///
    /// # Errors
    ///
    /// [`Invalid`](ErrorKind::Invalid), with the ways to install it.
    pub fn program(name: &str) -> Result<PathBuf> {
        let var = |name: &str| {
            env::var_os(name)
                .filter(|value| !value.is_empty())
                .map(PathBuf::from)
        };
        let cache = var("XDG_CACHE_HOME").or_else(|| Some(var("HOME")?.join(".cache")));
        let installed = var("KUBE_STEADY_SERVERS")
            .or_else(|| Some(cache?.join("kube-steady")))
            .map(|root| root.join("bin"));
        let path = env::var_os("PATH").unwrap_or_default();
        let folders = var("KUBEBUILDER_ASSETS")
            .into_iter()
            .chain(env::split_paths(&path))
            .chain(installed);
        let found = folders
            .map(|folder| folder.join(name))
            .find(|program| program.is_file());
        found.and_then(|program| std::path::absolute(program).ok()).ok_or_else(|| {
            Error::invalid(format!(
                "{name} is not installed: run scripts/install-servers from the source of kube-steady, \
                 or put it on PATH or in KUBEBUILDER_ASSETS"
            ))
        })
    }

    /// A loopback port that is free now, and that this process has not handed out lately. It lies
    /// below the range of outgoing connections, so it stays free while a server restarts.
    ///
    /// # Errors
    ///
    /// If there is none.
    pub fn free_port() -> Result<u16> {
        const FIRST: u32 = 12_000;
        const COUNT: u32 = 20_000;
        static NEXT: LazyLock<AtomicU32> = LazyLock::new(|| AtomicU32::new(fastrand::u32(..COUNT)));
        let mut ports = (0..COUNT)
            .filter_map(|_| u16::try_from(FIRST + NEXT.fetch_add(1, Relaxed) % COUNT).ok());
        let free = ports.find(|port| TcpListener::bind(("127.0.0.1", *port)).is_ok());
        free.ok_or_else(|| Error::new(ErrorKind::Unavailable, "no loopback port is free"))
    }

    /// Starts a program, with the folder as its working and home directory. It inherits only `PATH`,
    /// so it cannot find the user's cluster or credentials; pass variables through `env`.
    ///
    /// # Errors
    ///
    /// If the [`program`](Self::program) is not installed, or cannot be started.
    pub fn spawn(
        &self,
        program: &str,
        args: impl IntoIterator<Item = impl AsRef<OsStr>>,
    ) -> Result<Process> {
        let log = self.path().join(random_name("log"));
        let output = || {
            fs::File::options()
                .create(true)
                .append(true)
                .open(&log)
                .map_err(failed_to("open a log file"))
        };
        let mut command = shell(SUPERVISOR);
        command
            .arg(Self::program(program)?)
            .args(args)
            .current_dir(self.path())
            .stdout(output()?)
            .stderr(output()?);
        command
            .env_clear()
            .envs(env::var_os("PATH").map(|path| ("PATH", path)))
            .env("HOME", self.path());
        let child = Mutex::new(command.spawn().map_err(failed_to("start sh"))?);
        Ok(Process {
            name: program.to_owned(),
            child,
            log,
            _sandbox: self.clone(),
        })
    }
}

fn shell(script: &str) -> Command {
    let mut command = Command::new("/bin/sh");
    command.args(["-c", script, "sh"]).stdin(Stdio::piped());
    // Ctrl-C goes to our whole process group, and must not take the watchers with it.
    #[cfg(unix)]
    std::os::unix::process::CommandExt::process_group(&mut command, 0);
    command
}

/// A program that runs in a [`Sandbox`]. It is killed on drop, or when this process ends in any way.
#[derive(Debug)]
pub struct Process {
    name: String,
    child: Mutex<Child>,
    log: PathBuf,
    _sandbox: Sandbox,
}

impl Process {
    /// Its process id.
    pub fn id(&self) -> u32 {
        self.child.lock().id()
    }

    /// What it has written to stdout and stderr.
    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.log).unwrap_or_default()).into_owned()
    }

    /// How it ended, if it has.
    pub fn status(&self) -> Option<std::process::ExitStatus> {
        let mut child = self.child.lock();
        let status = child.try_wait().ok().flatten()?;
        // Its pid may be given to another process now.
        dismiss_watcher(&mut child);
        Some(status)
    }

    /// `Ok` while it runs.
    ///
    /// # Errors
    ///
    /// [`Stopped`](ErrorKind::Stopped), with the end of its log.
    pub fn check(&self) -> Result<()> {
        let Some(status) = self.status() else {
            return Ok(());
        };
        let log = self.log();
        let tail = &log[log.ceil_char_boundary(log.len().saturating_sub(3000))..];
        Err(Error::new(
            ErrorKind::Stopped,
            format!("{} ended with {status}:\n{tail}", self.name),
        ))
    }
}

fn dismiss_watcher(child: &mut Child) {
    if let Some(mut pipe) = child.stdin.take() {
        drop(pipe.write_all(b"\n"));
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let child = self.child.get_mut();
        drop(child.kill());
        dismiss_watcher(child);
        drop(child.wait());
    }
}
