//! The TLS settings of a Consul client.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use rustls::{
    ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme,
    client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
    crypto::{self, CryptoProvider},
    pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime, pem::PemObject},
};

use crate::{Error, Result};

#[derive(Clone, Debug, Default)]
pub(super) struct Tls {
    /// A file, or a folder of files.
    pub ca: Option<PathBuf>,
    /// A certificate and its key.
    pub identity: Option<(PathBuf, PathBuf)>,
    pub server_name: Option<String>,
    pub accept_any: bool,
}

impl Tls {
    pub(super) fn config(&self) -> Result<ClientConfig> {
        #[allow(
            deprecated,
            reason = "ring is what kube uses by default; an application can install another"
        )]
        let provider = CryptoProvider::get_default()
            .cloned()
            .unwrap_or_else(|| Arc::new(crypto::ring::default_provider()));
        let builder = ClientConfig::builder_with_provider(provider.clone())
            .with_safe_default_protocol_versions();
        let builder =
            builder.map_err(|error| Error::invalid("cannot set up TLS").with_source(error))?;
        let builder = match self.accept_any {
            true => builder
                .dangerous()
                .with_custom_certificate_verifier(Arc::new(AcceptAny(provider))),
            false => builder.with_root_certificates(self.roots()?),
        };
        let Some((certificate, key)) = &self.identity else {
            return Ok(builder.with_no_client_auth());
        };
        // The parser's error quotes the line that it stumbled on, which here would be key material.
        let secret = PrivateKeyDer::from_pem_slice(&read(key)?)
            .map_err(|_| invalid(key, "it holds no unencrypted PEM private key"))?;
        let config = builder.with_client_auth_cert(certificates(certificate)?, secret);
        config.map_err(|error| {
            invalid(key, &format!("it does not fit {}", certificate.display())).with_source(error)
        })
    }

    /// Like Consul, it ignores a port.
    pub(super) fn server_name(&self) -> Result<Option<ServerName<'static>>> {
        let Some(name) = &self.server_name else {
            return Ok(None);
        };
        let parse =
            |text: &str| ServerName::try_from(text.trim_matches(['[', ']']).to_owned()).ok();
        let parsed = parse(name).or_else(|| parse(name.rsplit_once(':')?.0));
        parsed
            .map(Some)
            .ok_or_else(|| Error::invalid(format!("invalid TLS server name {name:?}")))
    }

    fn roots(&self) -> Result<RootCertStore> {
        let found = match &self.ca {
            None => rustls_native_certs::load_native_certs().certs,
            Some(folder) if folder.is_dir() => {
                let entries = folder
                    .read_dir()
                    .map_err(|error| invalid(folder, "it cannot be read").with_source(error))?;
                // A mounted Secret has folders and other files beside its certificates.
                entries
                    .flatten()
                    .filter_map(|entry| certificates(&entry.path()).ok())
                    .flatten()
                    .collect()
            }
            Some(file) => certificates(file)?,
        };
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(found);
        match &self.ca {
            _ if !roots.is_empty() => Ok(roots),
            Some(path) => Err(invalid(path, "it holds no usable certificate")),
            None => Err(Error::invalid(
                "the system has no CA certificates: set CONSUL_CACERT",
            )),
        }
    }
}

fn certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>> {
    let found: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(&read(path)?).collect();
    found
        .ok()
        .filter(|found| !found.is_empty())
        .ok_or_else(|| invalid(path, "it holds no PEM certificate"))
}

fn read(path: &Path) -> Result<Vec<u8>> {
    let bytes = std::fs::read(path)
        .map_err(|error| invalid(path, "it cannot be read").with_source(error))?;
    Ok(bytes
        .strip_prefix("\u{feff}".as_bytes())
        .unwrap_or(&bytes)
        .to_vec())
}

fn invalid(path: &Path, why: &str) -> Error {
    Error::invalid(format!("invalid TLS file {}: {why}", path.display()))
}

/// For `CONSUL_HTTP_SSL_VERIFY=false`. The peer must still hold the key of what it presents.
#[derive(Debug)]
struct AcceptAny(Arc<CryptoProvider>);

type Verified<T> = Result<T, rustls::Error>;

impl ServerCertVerifier for AcceptAny {
    fn verify_server_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Verified<ServerCertVerified> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        cert: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Verified<HandshakeSignatureValid> {
        crypto::verify_tls12_signature(
            message,
            cert,
            signed,
            &self.0.signature_verification_algorithms,
        )
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        cert: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Verified<HandshakeSignatureValid> {
        crypto::verify_tls13_signature(
            message,
            cert,
            signed,
            &self.0.signature_verification_algorithms,
        )
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.0.signature_verification_algorithms.supported_schemes()
    }
}
