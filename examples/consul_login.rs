//! Logs a pod in to Consul, and writes a token that its agent already accepts.

mod common;

use std::{
    io::Write,
    path::{Path, PathBuf},
    process::ExitCode,
    time::Duration,
};

use anyhow::Context;
use clap::Parser;
use futures::FutureExt;
use kube_steady::{
    consul::{Consul, Login},
    pods::PodRef,
};
use tempfile::NamedTempFile;

/// Logs a pod in to Consul, and writes the token only once the local agent accepts it. Fit for an
/// init container.
///
/// It finds the agent as the consul command does (CONSUL_HTTP_ADDR and so on).
#[derive(Parser)]
struct Args {
    /// The auth method to log in with
    #[arg(long, value_name = "NAME")]
    auth_method: String,
    /// The service account's token
    #[arg(long, value_name = "F")]
    jwt_file: PathBuf,
    /// This pod, so that its token can be revoked when it is gone
    #[arg(long, value_name = "NS/NAME", value_parser = common::namespaced)]
    pod: (String, String),
    /// This pod's metadata.uid, which distinguishes it from a later pod of the same name
    #[arg(long, value_name = "UID")]
    pod_uid: Option<String>,
    /// Where to write the token: atomically, with mode 0600
    #[arg(long, value_name = "OUT")]
    token_file: PathBuf,
    /// When to give up
    #[arg(long, value_name = "SECONDS", value_parser = common::seconds, default_value = "60")]
    timeout: Duration,
}

fn main() -> ExitCode {
    let args = Args::parse();
    common::main(async |terminated| log_in(args, terminated).await)
}

async fn log_in(args: Args, terminated: common::Termination) -> anyhow::Result<()> {
    let terminated = terminated.shared();
    let consul = Consul::from_env()?;
    let (namespace, name) = args.pod;
    let pod = PodRef::new(namespace, name)?.with_uid(args.pod_uid.unwrap_or_default());
    let jwt = std::fs::read_to_string(&args.jwt_file)
        .with_context(|| format!("cannot read {}", args.jwt_file.display()))?;

    // The file is created before the login, so that a bad path does not leave a token behind.
    let unwritable = || format!("cannot write {}", args.token_file.display());
    let file = private_file_beside(&args.token_file).with_context(unwritable)?;

    let login = Login::new(args.auth_method, jwt)
        .pod(&pod)
        .timeout(args.timeout)
        .abort_on(terminated.clone());
    let token = match consul.login(login).await {
        Ok(token) => token,
        // The pod is being stopped, which is no failure of this program.
        Err(error) if terminated.peek().is_some() => {
            tracing::warn!("{error}");
            return Ok(());
        }
        Err(error) => return Err(error.into()),
    };

    if let Err(error) = publish(file, token.expose_secret(), &args.token_file) {
        // Nobody will ever read this token, so it should not stay valid.
        if let Err(error) = consul.logout(token.expose_secret()).await {
            tracing::warn!("{error}");
        }
        return Err(error.context(unwritable()));
    }
    tracing::info!(accessor_id = token.accessor_id(), %pod, "logged in");
    Ok(())
}

/// A temporary file with mode 0600. It is in the folder of `path`, since a rename is atomic only
/// within one file system.
fn private_file_beside(path: &Path) -> std::io::Result<NamedTempFile> {
    match path.parent() {
        Some(folder) if folder != Path::new("") => NamedTempFile::new_in(folder),
        _ => NamedTempFile::new_in("."),
    }
}

/// Renames the file into place only once it is whole, so that no reader sees half a token.
fn publish(mut file: NamedTempFile, secret: &str, path: &Path) -> anyhow::Result<()> {
    file.write_all(secret.as_bytes())?;
    file.as_file().sync_all()?;
    file.persist(path).map_err(|failure| failure.error)?;
    Ok(())
}
