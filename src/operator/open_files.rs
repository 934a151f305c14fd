//! Each watch takes a socket, so an operator with many namespaces can reach its limit on open files.

use std::fs::File;

use rustix::{
    io::Errno,
    process::{Resource, Rlimit, getrlimit, setrlimit},
};

use crate::{Error, ErrorKind, ReadinessGate, gate::Readiness};

/// Raises the soft limit to the hard limit, as Go's runtime does. The soft limit is often 1,024.
pub(super) fn raise_limit() {
    let Rlimit { maximum, .. } = getrlimit(Resource::Nofile);
    if let Err(error) = setrlimit(
        Resource::Nofile,
        Rlimit {
            current: maximum,
            maximum,
        },
    ) {
        tracing::debug!(%error, "the limit on open files stays as it is");
    }
}

/// A gate that has failed while the process cannot open another file.
pub(super) struct OpenFiles;

impl ReadinessGate for OpenFiles {
    fn readiness(&self) -> Readiness {
        match File::open("/dev/null") {
            Err(error) if Errno::from_io_error(&error) == Some(Errno::MFILE) => {
                let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
                let message = format!(
                    "the process has reached its limit of {limit} open files. Each kind needs a \
                     socket in each namespace, so raise the hard limit, or watch the whole cluster"
                );
                Readiness::failed(Error::new(ErrorKind::Unavailable, message))
            }
            _ => Readiness::ready(),
        }
    }
}
