//! A private certificate authority.

use std::path::PathBuf;

use base64::prelude::{BASE64_STANDARD, Engine};
use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    KeyUsagePurpose, PublicKeyData, SigningKey,
};

use crate::{Scratch, unique};

/// A certificate authority that nothing else trusts. Its files last as long as it does.
pub struct Authority {
    issuer: Issuer<'static, KeyPair>,
    name: String,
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
        let name = unique("test authority");
        params.distinguished_name.push(DnType::CommonName, &name);
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
        let key = KeyPair::generate().expect("a key");
        let folder = Scratch::new("ca");
        folder.write("ca.pem", params.self_signed(&key).expect("a certificate").pem());
        Self { issuer: Issuer::new(params, key), name, folder }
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
        self.save(cert, &key)
    }

    /// Signs a certificate with any content.
    pub fn issue_with(&self, params: &CertificateParams) -> Identity {
        let key = KeyPair::generate().expect("a key");
        self.save(params.signed_by(&key, &self.issuer).expect("a certificate").pem(), &key)
    }

    /// Makes a certificate that only its own key has signed, and keeps its files.
    pub fn self_signed(&self, params: &CertificateParams) -> Identity {
        let key = KeyPair::generate().expect("a key");
        self.save(params.self_signed(&key).expect("a certificate").pem(), &key)
    }

    /// Issues a certificate of X.509 version 1, as `openssl x509 -req` did before OpenSSL 3.2.
    pub fn issue_version_1(&self, common_name: &str) -> Identity {
        let is_p384 = self.issuer.key().algorithm() == &rcgen::PKCS_ECDSA_P384_SHA384;
        // ECDSA with SHA-384 or SHA-256.
        let oid = [0x2a, 0x86, 0x48, 0xce, 0x3d, 4, 3, if is_p384 { 3 } else { 2 }];
        let algorithm = der(0x30, &[&der(6, &[&oid])]);
        let name = |text: &str| {
            let attribute = der(0x30, &[&der(6, &[&[0x55, 4, 3]]), &der(12, &[text.as_bytes()])]);
            der(0x30, &[&der(0x31, &[&attribute])])
        };
        let dates = der(0x30, &[&der(23, &[b"200101000000Z"]), &der(24, &[b"21200101000000Z"])]);
        let (serial, key) = (der(2, &[&[1]]), KeyPair::generate().expect("a key"));
        let (issuer, subject) = (name(&self.name), name(common_name));
        let public_key = key.subject_public_key_info();
        let signed = der(0x30, &[&serial, &algorithm, &issuer, &dates, &subject, &public_key]);
        let signature = self.issuer.key().sign(&signed).expect("a signature");
        let cert = der(0x30, &[&signed, &algorithm, &der(3, &[&[0], &signature])]);
        let cert = BASE64_STANDARD.encode(cert);
        self.save(format!("-----BEGIN CERTIFICATE-----\n{cert}\n-----END CERTIFICATE-----\n"), &key)
    }

    fn save(&self, cert: String, key: &KeyPair) -> Identity {
        let (key, name) = (key.serialize_pem(), unique("identity"));
        Identity {
            cert_file: self.folder.write(&format!("{name}.crt"), &cert),
            key_file: self.folder.write(&format!("{name}.key"), &key),
            combined_file: self.folder.write(&format!("{name}.pem"), cert + &key),
        }
    }
}

/// A DER value of under 64 KiB.
fn der(tag: u8, parts: &[&[u8]]) -> Vec<u8> {
    let content = parts.concat();
    let header = match u16::try_from(content.len()).expect("a short value").to_be_bytes() {
        [0, length @ ..128] => vec![tag, length],
        [0, length] => vec![tag, 0x81, length],
        [high, low] => vec![tag, 0x82, high, low],
    };
    [header, content].concat()
}
