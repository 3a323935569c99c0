//! Servers that speak MongoDB's protocol and are another product.
//!
//! A feed proves that it has missed nothing with MongoDB's cluster times, resume tokens and
//! collection ids. None of these products promises those.

use bson::{Bson, Document};
use dispatcher_core::Fault;

const AMAZON: &str = "Amazon DocumentDB";
const AZURE_VCORE: &str = "Azure DocumentDB (Cosmos DB for MongoDB vCore)";

/// How a host's name ends. The first match counts.
const DOMAINS: [(&str, &str); 8] = [
    (".docdb.amazonaws.com", AMAZON),
    (".docdb.amazonaws.com.cn", AMAZON),
    (".docdb-elastic.amazonaws.com", AMAZON),
    (".mongocluster.cosmos.azure.com", AZURE_VCORE),
    (".cosmos.azure.com", "Azure Cosmos DB for MongoDB (RU)"),
    (".documents.azure.com", "Azure Cosmos DB for MongoDB (RU)"),
    (".firestore.goog", "Firestore with MongoDB compatibility"),
    (".oraclecloudapps.com", "Oracle Database API for MongoDB"),
];

/// The product that a server is, by its `host:port` and its reply to `hello`.
pub(crate) fn by_hello(address: &str, hello: &Document) -> Option<&'static str> {
    // Behind a tunnel, only the reply has the real names.
    let members = hello.get_array("hosts").into_iter().flatten().filter_map(Bson::as_str);
    let by_host = [address].into_iter().chain(members).find_map(by_host);
    let is_documentdb = hello
        .get_document("internal")
        .is_ok_and(|internal| internal.contains_key("documentdb_versions"));
    by_host.or(is_documentdb.then_some(AZURE_VCORE))
}

/// The product that a server is, by its reply to `buildInfo`.
pub(crate) fn by_build(build: &Document) -> Option<&'static str> {
    ["ferretdb", "ferretdbVersion"].iter().any(|key| build.contains_key(key)).then_some("FerretDB")
}

pub(crate) fn refusal(address: &str, product: &str) -> Fault {
    Fault::fatal(format!(
        "the server {address} is {product}, which lacks the change history that proves that no \
         commit is missed"
    ))
    .with_fix("use a MongoDB replica set or sharded cluster, on Atlas or your own")
    .with_summary("the server is not MongoDB")
}

fn by_host(address: &str) -> Option<&'static str> {
    let host = address.split(':').next()?.trim_end_matches('.').to_ascii_lowercase();
    DOMAINS.iter().find(|(domain, _)| host.ends_with(domain)).map(|(_, product)| *product)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_host_names_its_product_only_by_how_it_ends() {
        for (address, product) in [
            ("a.cluster-b.eu-west-1.DOCDB.amazonaws.com.:27017", Some("Amazon")),
            ("a.eu-west-1.docdb-elastic.amazonaws.com:27017", Some("Amazon")),
            ("a.mongocluster.cosmos.azure.com:10260", Some("vCore")),
            ("a.mongo.cosmos.azure.com:10255", Some("(RU)")),
            ("a.nam5.firestore.goog:443", Some("Firestore")),
            ("a.adb.eu-frankfurt-1.oraclecloudapps.com:27017", Some("Oracle")),
            ("a-shard-00-00.b.mongodb.net:27017", None),
            ("ec2-a.compute.amazonaws.com:27017", None),
            ("a.docdb.amazonaws.com.example.org:27017", None),
            ("[::1]:27017", None),
        ] {
            match (by_hello(address, &Document::new()), product) {
                (Some(found), Some(word)) => assert!(found.contains(word), "{address}: {found}"),
                (found, _) => assert_eq!(found, product, "{address}"),
            }
        }
    }
}
