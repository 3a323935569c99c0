//! TLS files and certificates that other tools accept.

use std::process::Command;
use std::sync::Arc;

use dispatcher_core::FaultClass;
use dispatcher_mongo_link::MongoLink;
use dispatcher_testkit::{Authority, Mongo, Scratch, eventually};
use futures_util::future::join_all;
use rcgen::{BasicConstraints, CertificateParams, ExtendedKeyUsagePurpose, IsCa, KeyPair};
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::ServerConfig;
use tokio_rustls::rustls::crypto::aws_lc_rs;
use tokio_rustls::rustls::pki_types::PrivateKeyDer;
use tokio_rustls::rustls::sign::{CertifiedKey, SingleCertAndKey};

use crate::connecting::{assert_says, read, read_at};

/// A self-signed certificate for 127.0.0.1.
struct Certificate {
    der: Vec<u8>,
    pem: String,
    key: KeyPair,
}

impl Certificate {
    fn new(change: impl FnOnce(&mut CertificateParams)) -> Self {
        let mut params = CertificateParams::new(["127.0.0.1".to_owned()]).unwrap();
        params.is_ca = IsCa::ExplicitNoCa;
        change(&mut params);
        let key = KeyPair::generate().unwrap();
        let certificate = params.self_signed(&key).unwrap();
        Self { der: certificate.der().to_vec(), pem: certificate.pem(), key }
    }

    /// Only the version's field changes. It is read before the signature.
    fn of_version_1() -> Self {
        let mut certificate = Self::new(|_| ());
        let version = certificate.der.windows(5).position(|it| it == [0xa0, 3, 2, 1, 2]).unwrap();
        certificate.der[version + 4] = 0;
        certificate
    }

    /// Serves the shared MongoDB with this certificate, and gives a URI that trusts `trusted`.
    async fn serve(&self, folder: &Scratch, trusted: &str) -> String {
        let provider = Arc::new(aws_lc_rs::default_provider());
        let key = PrivateKeyDer::Pkcs8(self.key.serialize_der().into());
        let key = provider.key_provider.load_private_key(key).unwrap();
        let served = SingleCertAndKey::from(CertifiedKey::new(vec![self.der.clone().into()], key));
        let config = ServerConfig::builder_with_provider(provider);
        let config = config.with_safe_default_protocol_versions().unwrap().with_no_client_auth();
        let acceptor = TlsAcceptor::from(Arc::new(config.with_cert_resolver(Arc::new(served))));
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (address, upstream) = (listener.local_addr().unwrap(), Mongo::shared().await.address());
        tokio::spawn(async move {
            while let Ok((socket, _)) = listener.accept().await {
                let (handshake, upstream) = (acceptor.accept(socket), upstream.clone());
                tokio::spawn(async move {
                    let mut server = TcpStream::connect(upstream).await?;
                    tokio::io::copy_bidirectional(&mut handshake.await?, &mut server).await
                });
            }
        });
        let ca_file = folder.write(&format!("{}.pem", address.port()), trusted);
        let options = "directConnection=true&serverSelectionTimeoutMS=500&tls=true";
        format!("mongodb://{address}/?{options}&tlsCAFile={}", ca_file.display())
    }
}

async fn assert_refused(uri: &str, cause: &str, fix: &str) {
    // A busy machine may not have finished the first handshake within the short time limit.
    eventually(cause, async || match read_at(uri).await {
        Err(fault) if fault.message().contains(cause) && fault.fix().unwrap().contains(fix) => {
            Ok(())
        }
        other => Err(other),
    })
    .await;
}

#[tokio::test]
async fn a_refused_certificate_is_described_in_words_with_a_way_to_make_one_that_works() {
    let folder = Scratch::new("certificates");
    let good = Certificate::new(|_| ());
    let uri = good.serve(&folder, &good.pem).await;
    eventually("a self-signed certificate to be accepted", async || read_at(&uri).await).await;

    let authority = Certificate::new(|it| it.is_ca = IsCa::Ca(BasicConstraints::Unconstrained));
    let nameless = Certificate::new(|it| it.subject_alt_names.clear());
    let expired = Certificate::new(|it| it.not_after = rcgen::date_time_ymd(2001, 1, 1));
    let early = Certificate::new(|it| it.not_before = rcgen::date_time_ymd(3001, 1, 1));
    let client =
        Certificate::new(|it| it.extended_key_usages = vec![ExtendedKeyUsagePurpose::ClientAuth]);
    let cases = [
        (&authority, &authority, "marked as a certificate authority's", "CA:FALSE"),
        (&Certificate::of_version_1(), &good, "of X.509 version 1", "-extfile"),
        (&good, &authority, "not signed by a trusted authority", "tlsCAFile names"),
        (&nameless, &nameless, "does not list this host", "subjectAltName=DNS:"),
        (&expired, &expired, "has expired", "renew it"),
        (&early, &early, "is not valid yet", "clock"),
        (&client, &client, "not meant for a server", "serverAuth"),
    ];
    join_all(cases.map(async |(served, trusted, cause, fix)| {
        assert_refused(&served.serve(&folder, &trusted.pem).await, cause, fix).await;
    }))
    .await;

    let plain =
        format!("{}&serverSelectionTimeoutMS=500&tlsInsecure=true", Mongo::shared().await.uri());
    assert_refused(&plain, "during the TLS handshake", "set tls=false").await;
}

#[tokio::test]
async fn a_tls_file_that_cannot_serve_is_refused_by_name_and_a_pipe_does_not_hang() {
    let (folder, authority) = (Scratch::new("files"), Authority::generate());
    let text = |path| std::fs::read_to_string(path).unwrap();
    let [ours, theirs] = ["ours", "theirs"].map(|name| authority.issue(name));
    let (certificate, key) = (text(&ours.cert_file), text(&ours.key_file));
    let uri = |option: &str, path: &std::path::Path| {
        format!("mongodb://127.0.0.1:1/?tls=true&{option}={}", path.display())
    };
    for (option, content, words) in [
        ("tlsCAFile", key.clone(), "no certificate in PEM form"),
        ("tlsCertificateKeyFile", key.clone(), "no certificate in PEM form"),
        ("tlsCertificateKeyFile", certificate.clone(), "no private key"),
        (
            "tlsCertificateKeyFile",
            certificate.clone() + &key.replace("PRIVATE", "ENCRYPTED PRIVATE"),
            "is encrypted",
        ),
        ("tlsCertificateKeyFile", certificate + &text(&theirs.key_file), "does not belong"),
    ] {
        let fault = read_at(&uri(option, &folder.write("file.pem", content))).await;
        assert_says(fault.clone(), FaultClass::Fatal, words);
        assert_says(fault, FaultClass::Fatal, option);
    }

    // The link reads the files again whenever it builds a client.
    for option in ["tlsCAFile", "tlsCertificateKeyFile"] {
        let path = folder.write(option, text(&ours.combined_file));
        let link = MongoLink::from_uri(&uri(option, &path)).unwrap();
        std::fs::remove_file(&path).unwrap();
        assert!(Command::new("mkfifo").arg(&path).status().unwrap().success());
        assert_says(read(&link).await, FaultClass::Transient, "not a regular file");
        assert_says(read_at(&uri(option, &path)).await, FaultClass::Fatal, "not a regular file");
    }
}
