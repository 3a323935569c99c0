//! A private certificate authority.

use std::path::PathBuf;

use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    KeyUsagePurpose,
};

use crate::{Scratch, unique};

/// A certificate authority that nothing else trusts. Its files last as long as it does.
pub struct Authority {
    issuer: Issuer<'static, KeyPair>,
    folder: Scratch,
}

/// The PEM files of a certificate that an [`Authority`] has issued.
#[derive(Clone, Debug)]
pub struct Identity {
    /// The certificate.
    pub cert_file: PathBuf,
    /// Its private key.
    pub key_file: PathBuf,
    /// Both in one file, as MongoDB wants them.
    pub combined_file: PathBuf,
}

impl Authority {
    /// Creates an authority with a new key.
    pub fn generate() -> Self {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.distinguished_name.push(DnType::CommonName, unique("test authority"));
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
        let key = KeyPair::generate().expect("a key");
        let folder = Scratch::new("ca");
        folder.write("ca.pem", params.self_signed(&key).expect("a certificate").pem());
        Self { issuer: Issuer::new(params, key), folder }
    }

    /// The authority's own certificate.
    pub fn ca_file(&self) -> PathBuf {
        self.folder.path().join("ca.pem")
    }

    /// Issues a certificate that serves a client, or a server on `localhost` and `127.0.0.1`.
    pub fn issue(&self, common_name: &str) -> Identity {
        let hosts = ["localhost", "127.0.0.1"].map(String::from);
        let mut params = CertificateParams::new(hosts).expect("valid host names");
        params.distinguished_name.push(DnType::CommonName, common_name);
        params.use_authority_key_identifier_extension = true;
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages =
            vec![ExtendedKeyUsagePurpose::ServerAuth, ExtendedKeyUsagePurpose::ClientAuth];
        let key = KeyPair::generate().expect("a key");
        let cert = params.signed_by(&key, &self.issuer).expect("a certificate").pem();
        let (key, name) = (key.serialize_pem(), unique("identity"));
        Identity {
            cert_file: self.folder.write(&format!("{name}.crt"), &cert),
            key_file: self.folder.write(&format!("{name}.key"), &key),
            combined_file: self.folder.write(&format!("{name}.pem"), cert + &key),
        }
    }
}
