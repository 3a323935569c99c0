//! TLS in front of a server that has none.

use std::path::Path;
use std::sync::Arc;

use rustls::ServerConfig;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::{JoinHandle, JoinSet};
use tokio_rustls::TlsAcceptor;

/// Serves a certificate on a loopback port, however unfit it is, and forwards what it decrypts.
#[derive(Debug)]
pub struct TlsRelay {
    port: u16,
    task: JoinHandle<()>,
}

impl TlsRelay {
    /// Forwards to `upstream`, which is `host:port`. The key need not be the certificate's.
    pub async fn start(upstream: String, cert_file: &Path, key_file: &Path) -> Self {
        let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
        let key = PrivateKeyDer::from_pem_file(key_file).expect("a key");
        let key = provider.key_provider.load_private_key(key).expect("a usable key");
        let chain = vec![CertificateDer::from_pem_file(cert_file).expect("a certificate")];
        let config = ServerConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .expect("TLS versions")
            .with_no_client_auth()
            .with_cert_resolver(Arc::new(SingleCertAndKey::from(CertifiedKey::new(chain, key))));
        let acceptor = TlsAcceptor::from(Arc::new(config));
        let listener = TcpListener::bind("127.0.0.1:0").await.expect("a free port");
        let port = listener.local_addr().expect("an address").port();
        let task = tokio::spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((client, _)) = listener.accept().await {
                let (handshake, upstream) = (acceptor.accept(client), upstream.clone());
                connections.spawn(async move {
                    let mut client = handshake.await?;
                    let mut server = TcpStream::connect(upstream).await?;
                    tokio::io::copy_bidirectional(&mut client, &mut server).await
                });
            }
        });
        Self { port, task }
    }

    /// The port that it listens on.
    pub fn port(&self) -> u16 {
        self.port
    }
}

impl Drop for TlsRelay {
    fn drop(&mut self) {
        self.task.abort();
    }
}
