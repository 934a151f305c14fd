//! The TLS settings of a client.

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
pub(crate) struct Tls {
    /// The CAs to trust in place of the system's.
    pub ca: Option<Ca>,
    pub client_certificate: Option<ClientCertificate>,
    pub server_name: Option<String>,
    pub skip_verify: bool,
}

#[derive(Clone, Debug)]
pub(crate) enum Ca {
    /// A PEM file, or a folder of such files.
    Path(PathBuf),
    /// PEM text, and the name of the setting that it came from.
    Text { pem: String, setting: &'static str },
}

#[derive(Clone, Debug)]
pub(crate) struct ClientCertificate {
    certificate: PathBuf,
    key: PathBuf,
}

impl ClientCertificate {
    pub(crate) fn new(certificate: impl Into<PathBuf>, key: impl Into<PathBuf>) -> Self {
        Self {
            certificate: certificate.into(),
            key: key.into(),
        }
    }
}

impl Tls {
    /// Whether any setting is present that makes sense only with TLS.
    pub(crate) fn is_configured(&self) -> bool {
        self.ca.is_some() || self.client_certificate.is_some() || self.server_name.is_some()
    }

    pub(crate) fn config(&self) -> Result<ClientConfig> {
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
            invalid(key, &format!("it does not match {}", certificate.display())).with_source(error)
        })
    }

    /// The name that the server's certificate must have. A port is ignored, as Consul ignores it.
    pub(crate) fn server_name(&self) -> Result<Option<ServerName<'static>>> {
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
        let Some(ca) = &self.ca else {
            roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
            if roots.is_empty() {
                let message = "the system has no CA certificates: name the server's CA, as \
                               CONSUL_CACERT and VAULT_CACERT do";
                return Err(Error::invalid(message));
            }
            return Ok(roots);
        };
        let (certificates, origin) = match ca {
            Ca::Path(path) if path.is_dir() => (read_folder(path)?, describe(path)),
            Ca::Path(path) => (read_certificates(path)?, describe(path)),
            Ca::Text { pem, setting } => {
                let certificates = parse_certificates(&start_sections_on_a_line(pem), setting)?;
                (certificates, (*setting).to_owned())
            }
        };
        let (_, unusable) = roots.add_parsable_certificates(certificates);
        if roots.is_empty() {
            let message = format!("invalid {origin}: it holds no usable certificate");
            return Err(Error::invalid(message));
        }
        // The `consul` command also skips unusable certificates, and a bundle that works with that
        // command must work here.
        if unusable > 0 {
            tracing::warn!(origin, unusable, "some CA certificates cannot be used");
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
    parse_certificates(&read_pem(path)?, &describe(path))
}

fn parse_certificates(pem: &str, origin: &str) -> Result<Vec<CertificateDer<'static>>> {
    let found: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(pem.as_bytes()).collect();
    let why = match found {
        Ok(found) if !found.is_empty() => return Ok(found),
        Ok(_) => "it holds no PEM certificate",
        // The parser's error is not passed on, because the text may hold a key as well.
        Err(_) => "a PEM section in it is damaged or cut off",
    };
    Err(Error::invalid(format!("invalid {origin}: {why}")))
}

fn read_pem(path: &Path) -> Result<String> {
    let bytes = std::fs::read(path)
        .map_err(|error| invalid(path, "it cannot be read").with_source(error))?;
    Ok(start_sections_on_a_line(&String::from_utf8_lossy(&bytes)))
}

/// The parser silently skips a section that does not begin its line. In files that were joined, a
/// section may follow a byte-order mark, or the last line of the file before.
fn start_sections_on_a_line(pem: &str) -> String {
    pem.replace("-----BEGIN ", "\n-----BEGIN ")
}

fn describe(path: &Path) -> String {
    format!("TLS file {}", path.display())
}

fn invalid(path: &Path, why: &str) -> Error {
    Error::invalid(format!("invalid {}: {why}", describe(path)))
}

/// The verifier for a user who has turned verification off. It accepts any certificate, but the
/// peer must still hold that certificate's key.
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
