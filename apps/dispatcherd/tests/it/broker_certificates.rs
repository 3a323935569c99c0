//! The broker's certificate, as people really make it.
#![cfg(feature = "tls")]

use std::path::Path;

use dispatcher_testkit::{Authority, Feed, Identity, Ledger, Rabbit, TlsRelay};
use rcgen::{BasicConstraints, CertificateParams, ExtendedKeyUsagePurpose, IsCa, date_time_ymd};

use crate::program::{run, shared_feed};

/// Puts the broker behind `served`, and has the feed trust `ca_file`.
async fn serve(feed: &mut Feed, rabbit: &Rabbit, served: &Identity, ca_file: &Path) -> TlsRelay {
    let relay = TlsRelay::start(rabbit.address(), &served.cert_file, &served.key_file).await;
    feed.set("rabbitmq.uri", uri(rabbit, &relay)).set("rabbitmq.tls.ca_file", ca_file.to_str());
    relay
}

fn uri(rabbit: &Rabbit, relay: &TlsRelay) -> String {
    let address = format!("127.0.0.1:{}", relay.port());
    rabbit.uri().replacen("amqp", "amqps", 1).replace(&rabbit.address(), &address)
}

fn leaf(change: impl FnOnce(&mut CertificateParams)) -> CertificateParams {
    let mut params = CertificateParams::new(["localhost".into(), "127.0.0.1".into()]).unwrap();
    change(&mut params);
    params
}

/// `openssl req -x509` marks its certificate as a CA.
fn like_openssl(change: impl FnOnce(&mut CertificateParams)) -> CertificateParams {
    let mut params = leaf(change);
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    params
}

fn expired(params: &mut CertificateParams) {
    params.not_after = date_time_ymd(2020, 1, 1);
}

fn for_another_host(params: &mut CertificateParams) {
    params.subject_alt_names = vec![rcgen::SanType::DnsName("broker.test".try_into().unwrap())];
}

#[tokio::test]
async fn a_certificate_that_is_itself_the_ca_file_is_accepted() {
    let ((mut feed, rabbit), authority) = (shared_feed().await, Authority::generate());
    let self_signed = authority.self_signed(&like_openssl(|_| {}));
    for served in [&self_signed, &authority.self_signed(&leaf(|_| {})), &authority.issue("broker")]
    {
        let _relay = serve(&mut feed, rabbit, served, &served.cert_file).await;
        run(&feed, &["check"]).await.assert(0, &["amqps://"]);
    }

    let _relay = serve(&mut feed, rabbit, &self_signed, &self_signed.cert_file).await;
    let (_daemon, ledger) = (feed.start().await, Ledger::new(1));
    ledger.write(&feed.commits, 2).await;
    ledger.assert_delivered(&rabbit.consume(&feed.queue)).await;
}

#[tokio::test]
async fn a_trusted_certificate_still_needs_its_dates_its_name_and_its_key() {
    let ((mut feed, rabbit), authority) = (shared_feed().await, Authority::generate());
    let made = |params| authority.self_signed(&params);
    let stranger = made(like_openssl(|_| {}));
    for (served, words) in [
        (made(like_openssl(expired)), "has expired"),
        (made(leaf(expired)), "has expired"),
        (made(like_openssl(|it| it.not_before = date_time_ymd(3000, 1, 1))), "is not valid yet"),
        (made(like_openssl(for_another_host)), "is for another host name"),
        (made(like_openssl(|it| it.subject_alt_names.clear())), "has no subjectAltName"),
        (Identity { key_file: stranger.key_file, ..made(like_openssl(|_| {})) }, "BadSignature"),
    ] {
        let _relay = serve(&mut feed, rabbit, &served, &served.cert_file).await;
        run(&feed, &["check"]).await.assert(1, &[words, "fix: "]);
    }
}

#[tokio::test]
async fn a_refusal_says_what_is_wrong_and_how_to_make_a_certificate_that_works() {
    let ((mut feed, rabbit), authority) = (shared_feed().await, Authority::generate());
    let for_clients = leaf(|it| it.extended_key_usages = vec![ExtendedKeyUsagePurpose::ClientAuth]);
    for (served, words) in [
        (authority.issue_version_1("localhost"), ["is of X.509 version 1", "-extfile"]),
        (authority.self_signed(&like_openssl(|_| {})), ["is self-signed", "that very certificate"]),
        (authority.self_signed(&leaf(|_| {})), ["not signed by a trusted CA", "set the CA file"]),
        (authority.issue_with(&leaf(expired)), ["has expired", "renew it"]),
        (authority.issue_with(&for_clients), ["not meant for a server", "serverAuth"]),
    ] {
        let _relay = serve(&mut feed, rabbit, &served, &authority.ca_file()).await;
        let ran = run(&feed, &["check"]).await;
        assert!(!ran.assert(1, &words).output().contains("OtherError"), "{ran:?}");
    }
}

#[tokio::test]
async fn the_uri_may_name_the_ca_file_and_the_name_to_verify() {
    let ((mut feed, rabbit), authority) = (shared_feed().await, Authority::generate());
    let served = authority.issue_with(&leaf(for_another_host));
    let relay = TlsRelay::start(rabbit.address(), &served.cert_file, &served.key_file).await;
    let with = |query: &str| format!("{}?{query}", uri(rabbit, &relay));
    let (ca_file, name) = (authority.ca_file(), "server_name_indication=broker.test");
    let trust = format!("cacertfile={}", ca_file.display());

    feed.set("rabbitmq.uri", with(&format!("{trust}&verify=verify_peer&{name}")));
    assert!(!run(&feed, &["check"]).await.assert(0, &[]).stderr.contains("RabbitMQ URI"));
    feed.set("rabbitmq.uri", with(&format!("{trust}&verify=verify_none")));
    run(&feed, &["check"]).await.assert(1, &["ignoring verify", "for another host name"]);
    feed.set("rabbitmq.uri", with(&format!("cacertfile=/missing.pem&{name}")));
    run(&feed, &[]).await.assert(2, &["rabbitmq.uri", "/missing.pem"]);
    feed.set("rabbitmq.tls.ca_file", ca_file.to_str());
    run(&feed, &["check"]).await.assert(0, &["ignoring cacertfile"]);
}
