//! A temporary folder and child processes that cannot outlive the test process.
//!
//! Destructors do not run for statics, on abort or on SIGKILL. So each thing is watched by a small
//! shell that reads a pipe from this process, and cleans up when the pipe closes.

use std::{
    env,
    ffi::OsStr,
    fs,
    io::{Read, Seek, SeekFrom},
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

/// This shell forks a watchdog and then becomes the program, which so keeps the pid. When the pipe
/// closes, the watchdog kills the program's process group, and so whatever the program has started.
/// The watchdog is in that group, so the group's id cannot have passed to another process.
///
/// Some programs, such as `timeout`, leave the group. On Linux the watchdog finds those by a variable
/// that they have inherited, whose value is this shell's first argument.
const SUPERVISOR: &str = r#"exec 3<&0; id=$1; shift
(trap '' TERM INT HUP; read -r _ <&3
kill -s KILL $(grep -lzxF "KUBE_STEADY_PROCESS=$id" /proc/[0-9]*/environ | cut -d/ -f3)
kill -s KILL -- -$$) 2>/dev/null &
KUBE_STEADY_PROCESS=$id exec "$@" </dev/null 3<&-"#;

/// How much of a program's output an error shows, in bytes.
const END_OF_LOG: u64 = 3000;

/// This shell removes the folder when the pipe closes. It tries more than once, since a server that
/// is being killed may still write a file.
const JANITOR: &str = r#"read -r _; for _ in 1 2 3 4 5; do rm -rf -- "$1" && break; sleep 1; done"#;

/// The variable that picks a version of Kubernetes.
const VERSION: &str = "KUBE_STEADY_KUBERNETES";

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
        // `wait` closes the pipe first, which sets the janitor to work.
        let _ = self.janitor.wait();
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

    /// Finds a program in `KUBEBUILDER_ASSETS`, then on `PATH`, then where
    /// `scripts/install-servers` puts it: `bin` in `KUBE_STEADY_SERVERS`, by default `kube-steady`
    /// in the user's cache folder. For `etcd`, a copy of 3.5.13 or later comes before any older
    /// copy, wherever each is.
    ///
    /// If `KUBE_STEADY_KUBERNETES` names a version, such as `1.33.4`, Kubernetes' servers come only
    /// from where the script puts that version: `kubernetes-1.33.4`, beside `bin`.
    ///
    /// # Errors
    ///
    /// [`Invalid`](ErrorKind::Invalid), with the ways to install it.
    pub fn program(name: &str) -> Result<PathBuf> {
        if let Some(version) = pinned_version(name) {
            let folder = install_root().map(|root| root.join(format!("kubernetes-{version}")));
            return find_in(folder, name).ok_or_else(|| {
                Error::invalid(format!(
                    "{name} {version} is not installed: run scripts/install-servers from the \
                     source of kube-steady, with {VERSION}={version}"
                ))
            });
        }
        find_in(search_path(), name).ok_or_else(|| {
            Error::invalid(format!(
                "{name} is not installed: run scripts/install-servers from the source of \
                 kube-steady, or put it on PATH or in KUBEBUILDER_ASSETS"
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

    /// Starts a program, with the folder as its working and home directory. It inherits only
    /// `PATH`, so it cannot find the user's cluster or credentials; pass variables through `env`.
    ///
    /// # Errors
    ///
    /// If the [`program`](Self::program) is not installed, or cannot be started.
    pub fn spawn(
        &self,
        program: &str,
        args: impl IntoIterator<Item = impl AsRef<OsStr>>,
    ) -> Result<Process> {
        let mut command = Command::new(Self::program(program)?);
        command.args(args).current_dir(self.path());
        self.spawn_command(program, &command)
    }

    /// Starts the program of `wanted`, with its arguments, its variables and its working directory.
    pub(super) fn spawn_command(&self, name: &str, wanted: &Command) -> Result<Process> {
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
            .arg(&log)
            .arg(wanted.get_program())
            .args(wanted.get_args())
            .stdout(output()?)
            .stderr(output()?);
        if let Some(folder) = wanted.get_current_dir() {
            command.current_dir(folder);
        }
        command
            .env_clear()
            .envs(env::var_os("PATH").map(|path| ("PATH", path)))
            .env("HOME", self.path())
            .envs(
                wanted
                    .get_envs()
                    .filter_map(|(name, value)| Some((name, value?))),
            );
        let child = Mutex::new(command.spawn().map_err(failed_to("start sh"))?);
        Ok(Process {
            name: name.to_owned(),
            child,
            log,
            _sandbox: self.clone(),
        })
    }
}

/// The version that a program must be of. No other may stand in, or a test would pass on a version
/// that it never ran on.
fn pinned_version(program: &str) -> Option<String> {
    let is_a_server = program.starts_with("kube-") || program == "kubelet";
    let version = variable(VERSION).filter(|_| is_a_server)?;
    Some(version.to_string_lossy().into_owned())
}

/// The folders in which any other program is looked for, in order.
fn search_path() -> Vec<PathBuf> {
    let mut folders = Vec::new();
    folders.extend(variable("KUBEBUILDER_ASSETS"));
    folders.extend(env::split_paths(&env::var_os("PATH").unwrap_or_default()));
    folders.extend(install_root().map(|root| root.join("bin")));
    folders
}

/// The folder under which `scripts/install-servers` installs.
fn install_root() -> Option<PathBuf> {
    let cache = variable("XDG_CACHE_HOME").or_else(|| Some(variable("HOME")?.join(".cache")));
    variable("KUBE_STEADY_SERVERS").or_else(|| Some(cache?.join("kube-steady")))
}

/// Chooses among the copies of a program in `folders`, by the same rule as the script.
fn find_in(folders: impl IntoIterator<Item = PathBuf>, name: &str) -> Option<PathBuf> {
    // The paths are made absolute because the program starts in another working directory.
    let copies: Vec<PathBuf> = folders
        .into_iter()
        .filter_map(|folder| std::path::absolute(folder.join(name)).ok())
        .filter(|path| is_executable(path))
        .collect();
    let modern_etcd = copies
        .iter()
        .find(|copy| name == "etcd" && is_modern_etcd(copy));
    modern_etcd.or(copies.first()).cloned()
}

pub(super) fn is_executable(path: &Path) -> bool {
    fs::metadata(path).is_ok_and(|file| {
        #[cfg(unix)]
        if std::os::unix::fs::MetadataExt::mode(&file) & 0o111 == 0 {
            return false;
        }
        file.is_file()
    })
}

/// Whether this etcd lets the API server serve consistent lists from its watch cache, as it does in
/// production.
fn is_modern_etcd(program: &Path) -> bool {
    let Ok(output) = Command::new(program).arg("--version").output() else {
        return false;
    };
    let text = String::from_utf8_lossy(&output.stdout);
    let version = text
        .lines()
        .find_map(|line| line.strip_prefix("etcd Version: "));
    let numbers = version.unwrap_or_default().split(['.', '-', '+']);
    numbers
        .map_while(|number| number.parse::<u32>().ok())
        .ge([3, 5, 13])
}

/// A variable that is empty counts as unset, as it does in the script.
fn variable(name: &str) -> Option<PathBuf> {
    let value = env::var_os(name).filter(|value| !value.is_empty());
    value.map(PathBuf::from)
}

fn shell(script: &str) -> Command {
    let mut command = Command::new("/bin/sh");
    command.args(["-c", script, "sh"]).stdin(Stdio::piped());
    // If this process runs in a sandbox itself, that sandbox's watchdog must not kill ours.
    command.env_remove("KUBE_STEADY_PROCESS");
    // Ctrl-C goes to our whole process group, and must not take the watchdogs with it.
    #[cfg(unix)]
    std::os::unix::process::CommandExt::process_group(&mut command, 0);
    command
}

/// A program that runs in a [`Sandbox`]. It is killed on drop, or when this process ends in any
/// way, and so are the programs that it has started.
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
        self.child.lock().try_wait().ok().flatten()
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
        let message = format!("{} ended with {status}:\n{}", self.name, self.end_of_log());
        Err(Error::new(ErrorKind::Stopped, message))
    }

    pub(super) fn end_of_log(&self) -> String {
        let read = || {
            let mut file = fs::File::open(&self.log)?;
            file.seek(SeekFrom::Start(
                file.metadata()?.len().saturating_sub(END_OF_LOG),
            ))?;
            let mut end = Vec::new();
            file.take(END_OF_LOG).read_to_end(&mut end).map(|_| end)
        };
        String::from_utf8_lossy(&read().unwrap_or_default()).into_owned()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let child = self.child.get_mut();
        // An error here means that the program has ended already.
        let _ = child.kill();
        // `wait` closes the pipe, which sets the watchdog to work.
        let _ = child.wait();
    }
}
