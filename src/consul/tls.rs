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
    /// The CAs to trust in place of the system's: a file, or a folder of files.
    pub ca: Option<PathBuf>,
    pub client_certificate: Option<ClientCertificate>,
    pub server_name: Option<String>,
    pub skip_verify: bool,
}

#[derive(Clone, Debug)]
pub(super) struct ClientCertificate {
    pub certificate: PathBuf,
    pub key: PathBuf,
}

impl Tls {
    pub(super) fn config(&self) -> Result<ClientConfig> {
        let provider = crypto_provider();
        let builder = ClientConfig::builder_with_provider(provider.clone())
            .with_safe_default_protocol_versions()
            .map_err(|error| Error::invalid("cannot set up TLS").with_source(error))?;
        let builder = if self.skip_verify {
            let verifier = Arc::new(AcceptAny(provider));
            builder
                .dangerous()
                .with_custom_certificate_verifier(verifier)
        } else {
            builder.with_root_certificates(self.roots()?)
        };
        let Some(ClientCertificate { certificate, key }) = &self.client_certificate else {
            return Ok(builder.with_no_client_auth());
        };
        // The parser's error quotes the line that it stumbled on, which here would be key material.
        let secret = PrivateKeyDer::from_pem_slice(read_pem(key)?.as_bytes())
            .map_err(|_| invalid(key, "it holds no unencrypted PEM private key"))?;
        let config = builder.with_client_auth_cert(read_certificates(certificate)?, secret);
        config.map_err(|error| {
            invalid(key, &format!("it does not fit {}", certificate.display())).with_source(error)
        })
    }

    /// The name that the agent's certificate must have. Like Consul, it ignores a port.
    pub(super) fn server_name(&self) -> Result<Option<ServerName<'static>>> {
        let Some(name) = &self.server_name else {
            return Ok(None);
        };
        let parse = |text: &str| ServerName::try_from(text.trim_matches(['[', ']']).to_owned());
        // The whole name is tried first, since an IPv6 address has colons of its own.
        let without_port = name
            .rsplit_once(':')
            .map_or(name.as_str(), |(host, _)| host);
        match parse(name).or_else(|_| parse(without_port)) {
            Ok(parsed) => Ok(Some(parsed)),
            Err(_) => Err(Error::invalid(format!("invalid TLS server name {name:?}"))),
        }
    }

    fn roots(&self) -> Result<RootCertStore> {
        let mut roots = RootCertStore::empty();
        let Some(path) = &self.ca else {
            roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
            if roots.is_empty() {
                let message = "the system has no CA certificates: set CONSUL_CACERT";
                return Err(Error::invalid(message));
            }
            return Ok(roots);
        };
        let certificates = if path.is_dir() {
            read_folder(path)?
        } else {
            read_certificates(path)?
        };
        let (_, unusable) = roots.add_parsable_certificates(certificates);
        if roots.is_empty() {
            return Err(invalid(path, "it holds no usable certificate"));
        }
        // The `consul` command skips these too, so a bundle that works for it must work here.
        if unusable > 0 {
            let path = path.display();
            tracing::warn!(%path, unusable, "some CA certificates cannot be used");
        }
        Ok(roots)
    }
}

/// The process's default provider, or else ring, which is what kube uses by default.
fn crypto_provider() -> Arc<CryptoProvider> {
    match CryptoProvider::get_default() {
        Some(installed) => installed.clone(),
        #[allow(deprecated, reason = "an application can install another provider")]
        None => Arc::new(crypto::ring::default_provider()),
    }
}

fn read_folder(folder: &Path) -> Result<Vec<CertificateDer<'static>>> {
    let entries = folder
        .read_dir()
        .map_err(|error| invalid(folder, "it cannot be read").with_source(error))?;
    let mut certificates = Vec::new();
    for entry in entries.flatten() {
        match read_certificates(&entry.path()) {
            Ok(found) => certificates.extend(found),
            // A mounted Secret has folders and other files beside its certificates.
            Err(error) => tracing::debug!("skipped in the folder of CAs: {error}"),
        }
    }
    Ok(certificates)
}

fn read_certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>> {
    let pem = read_pem(path)?;
    let found: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(pem.as_bytes()).collect();
    match found {
        Ok(found) if found.is_empty() => Err(invalid(path, "it holds no PEM certificate")),
        Ok(found) => Ok(found),
        // The parser's error is not passed on, because the file may hold a key as well.
        Err(_) => Err(invalid(path, "a PEM section in it is damaged or cut off")),
    }
}

fn read_pem(path: &Path) -> Result<String> {
    let bytes = std::fs::read(path)
        .map_err(|error| invalid(path, "it cannot be read").with_source(error))?;
    // The parser silently skips a section that does not begin its line. In files that were joined,
    // one may follow a byte-order mark, or the last line of the file before.
    Ok(String::from_utf8_lossy(&bytes).replace("-----BEGIN ", "\n-----BEGIN "))
}

fn invalid(path: &Path, why: &str) -> Error {
    Error::invalid(format!("invalid TLS file {}: {why}", path.display()))
}

/// The verifier for `CONSUL_HTTP_SSL_VERIFY=false`. It accepts any certificate, but the peer must
/// still hold that certificate's key.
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
