//! The options of a URI, as other tools write them.

use dispatcher_core::FaultClass;
use dispatcher_mongo_link::MongoLink;
use dispatcher_testkit::{Mongo, tapeworm};

use crate::connecting::{assert_says, read};

#[tokio::test]
async fn an_option_that_is_ignored_is_named_in_a_warning() {
    let uri = Mongo::shared().await.uri();
    for (options, warning) in [
        ("authMechanism=DEFAULT&readPreference=primary&appname=MongoDB+Compass&ssl=false", ""),
        ("retryWrites=true&w=majority&appName=Cluster0&serverSelectionTimeoutMS=0", ""),
        ("uuidRepresentation=standard", "do not apply here: uuidRepresentation"),
        ("uuidRepresentation=javaLegacy&bsonRegExp=true", ": uuidRepresentation, bsonRegExp"),
        ("tlsInsecure=false", "TLS is off: tlsInsecure"),
        ("tls=false&tlsInsecure=false", "TLS is off: tlsInsecure"),
        ("tls=false&tlsCAFile=/hunter", "TLS is off: tlsCAFile"),
        ("readPreference=secondaryPreferred", "the primary is always read: readPreference"),
        ("readPreferenceTags=a:hunter&readPreferenceTags=", "read: readPreferenceTags"),
        ("w=0&journal=true&readConcernLevel=hunter", "concern: w, journal, readConcernLevel"),
        ("authMechanismProperties=A:hunter", "does not use them: authMechanismProperties"),
    ] {
        let link = MongoLink::from_uri(&format!("{uri}&{options}")).unwrap();
        assert_eq!(read(&link).await, Ok(()), "{options}");
        let warnings = link.uri_warnings().join("\n");
        assert!(
            warnings.ends_with(warning) && !warnings.contains("hunter"),
            "{options}: {warnings}"
        );
        assert_eq!(warnings.is_empty(), warning.is_empty(), "{options}: {warnings}");
    }
}

#[test]
fn a_refusal_names_the_option_and_what_to_do() {
    let long_name = format!("appName={}", "hunter".repeat(22));
    for (options, words) in [
        ("foo=hunter", "the option foo is unknown"),
        ("replicaSett=hunter", "write replicaSet"),
        ("replicaSet=", "set replicaSet to a value"),
        ("replicaSet=hunter&REPLICASET=b", "sets replicaSet twice"),
        ("tls=true&ssl=false", "sets tls twice"),
        ("retryWrites=hunter", "set retryWrites to true or false"),
        ("heartbeatFrequencyMS=100", "heartbeatFrequencyMS to a whole number of at least 500"),
        ("maxConnecting=0", "maxConnecting to a whole number of at least 1"),
        ("directConnection=true", "directConnection=true allows only one host"),
        ("loadBalanced=true", "loadBalanced=true allows only one host"),
        (&long_name, "appName has more than"),
        ("authMechanism=hunter", "set authMechanism to one of"),
        ("authMechanism=gssapi", "authMechanism=GSSAPI is not supported"),
        ("authMechanism=x509", "MONGODB-X509 needs a client certificate"),
        ("authMechanism=MONGODB-OIDC", "only with authMechanismProperties=ENVIRONMENT:k8s"),
        ("tls=true&tlsAllowInvalidHostnames=true", "tlsAllowInvalidHostnames is not supported"),
        ("tlsInsecure=true&tlsAllowInvalidCertificates=false", "both tlsInsecure and"),
        ("tls=true&tlsCRLFile=/hunter", "tlsCRLFile is not supported"),
        ("proxyHost=hunter", "proxyHost is not supported"),
    ] {
        let link = MongoLink::from_uri(&format!("mongodb://localhost,localhost:1/?{options}"));
        assert_says(link.map(drop), FaultClass::Fatal, words);
    }
    let copied = MongoLink::from_uri("mongodb://app:<db_password>@localhost/");
    assert_says(copied.map(drop), FaultClass::Fatal, "placeholder");
}

#[tokio::test]
async fn every_option_of_nodes_driver_is_known() {
    let list =
        "console.log(Object.keys(require('mongodb/lib/connection_string').OPTIONS).join(' '))";
    let names = tapeworm().await.run(list, &[]).await;
    assert!(names.split_whitespace().count() > 100, "{names}");
    for name in names.split_whitespace() {
        let Err(fault) = MongoLink::from_uri(&format!("mongodb://localhost/?{name}=hunter")) else {
            continue;
        };
        let text = format!("{fault:#}");
        assert!(text.to_lowercase().contains(&name.to_lowercase()), "{name}: {text}");
        assert!(!text.contains("unknown") && fault.fix().is_some(), "{name}: {text}");
        assert!(!text.contains("hunter") || name.ends_with("File"), "{name}: {text}");
    }
}
