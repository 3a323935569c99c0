//! Every option of the connection string specification and of Node's driver, with what is done about it.

/// How an option is treated.
#[derive(Clone, Copy)]
pub(crate) enum Rule {
    /// It is used, and is `true` or `false`.
    Flag,
    /// It is used, and is a whole number.
    Number { least: u32 },
    /// It is used, and is one of these in any case.
    OneOf(&'static [&'static str]),
    /// It is used, with any value.
    Text,
    /// It changes nothing about safety or delivery. The text is the reason, for the warning.
    Ignored(&'static str),
    /// Going on without it could be unsafe, or reach something else. The text is the fix.
    Refused(&'static str),
}

pub(crate) const TUNING: &str = "that do not apply here";
pub(crate) const PRIMARY: &str = "since the primary is always read";
pub(crate) const CONCERN: &str = "since every write waits for a majority, and each read sets its \
                                  own read concern";

const MECHANISMS: &[&str] = &[
    "DEFAULT",
    "SCRAM-SHA-256",
    "SCRAM-SHA-1",
    "MONGODB-X509",
    "MONGODB-AWS",
    "MONGODB-OIDC",
    "PLAIN",
    "GSSAPI",
    "MONGODB-CR",
];

/// The names of each row are separated by white space.
const RULES: &[(Rule, &str)] = &[
    (
        Rule::Flag,
        "directConnection enableOverloadRetargeting loadBalanced retryReads retryWrites ssl
         sslValidate tls tlsAllowInvalidCertificates tlsAllowInvalidHostnames tlsInsecure",
    ),
    (
        Rule::Number { least: 0 },
        "connectTimeoutMS localThresholdMS maxAdaptiveRetries maxIdleTimeMS maxPoolSize minPoolSize
         serverSelectionTimeoutMS srvMaxHosts",
    ),
    (Rule::Number { least: 1 }, "maxConnecting"),
    (Rule::Number { least: 500 }, "heartbeatFrequencyMS"),
    (Rule::OneOf(MECHANISMS), "authMechanism"),
    (Rule::OneOf(&["auto", "poll", "stream"]), "serverMonitoringMode"),
    (
        Rule::Text,
        "appName authMechanismProperties authSource replicaSet srvServiceName sslCA sslPEMKeyFile
         tlsCAFile tlsCertificateKeyFile",
    ),
    (Rule::Ignored(PRIMARY), "maxStalenessSeconds readPreference readPreferenceTags slaveOk"),
    (
        Rule::Ignored(CONCERN),
        "fsync j journal readConcern readConcernLevel safe w writeConcern wtimeout wtimeoutMS",
    ),
    (
        Rule::Ignored("since revocation is never checked"),
        "requestOCSP tlsDisableCertificateRevocationCheck tlsDisableOCSPEndpointCheck",
    ),
    (
        Rule::Ignored(TUNING),
        "__skipPingOnConnect adaptiveRetries autoReconnect autoSelectFamily
         autoSelectFamilyAttemptTimeout bsonRegExp bufferMaxEntries checkKeys compressors
         connectionType driverInfo enableTrace enableUtf8Validation family fieldsAsRaw
         forceServerObjectId hints ignoreUndefined index keepAlive keepAliveInitialDelay lookup
         maxLifeTimeMS minHeartbeatFrequencyMS minInternalBufferSize mongodbLogComponentSeverities
         mongodbLogMaxDocumentLength mongodbLogPath monitorCommands name noDelay pkFactory poolSize
         promoteBuffers promoteLongs promoteValues raw reconnectInterval reconnectTries
         serializeFunctions serverSelectionTryOnce socketCheckIntervalMS socketTimeoutMS srvPoller
         timeoutMS useBigInt64 useNewUrlParser useUnifiedTopology uuidRepresentation
         waitQueueMultiple waitQueueSize waitQueueTimeoutMS zlibCompressionLevel",
    ),
    (
        Rule::Refused("store the key unencrypted, readable only by this process's user"),
        "passphrase sslPass tlsCertificateKeyFilePassword",
    ),
    (
        Rule::Refused("put the certificate and its key in one PEM file, as tlsCertificateKeyFile"),
        "cert key pfx sslCert sslKey tlsCertificateFile",
    ),
    (
        Rule::Refused("put the certificates to trust in a PEM file, and name it as tlsCAFile"),
        "allowPartialTrustChain ca tlsUseSystemCA",
    ),
    (
        Rule::Refused("remove it, if you accept that revoked certificates are not noticed"),
        "crl sslCRL tlsCRLFile",
    ),
    (
        Rule::Refused("connect by a name that the server's certificate lists, and remove it"),
        "checkServerIdentity servername",
    ),
    (
        Rule::Refused("remove it; only tlsAllowInvalidCertificates=true turns the check off"),
        "rejectUnauthorized",
    ),
    (
        Rule::Refused("remove it; TLS 1.2 or 1.3 is used, with the TLS library's own settings"),
        "ALPNProtocols ciphers ecdhCurve minDHSize pskCallback requestCert secureContext
         secureProtocol session SNICallback",
    ),
    (
        Rule::Refused("remove it, and let this machine reach MongoDB by its ordinary route"),
        "localAddress localPort proxyHost proxyPassword proxyPort proxyUsername",
    ),
    (Rule::Refused("write the login before the host, as user:password@host"), "auth"),
    (Rule::Refused("name the database that holds the user as authSource"), "dbName"),
    (Rule::Refused("write directConnection=true or replicaSet=<name> instead"), "connect"),
    (Rule::Refused("log in with SCRAM-SHA-256 or MONGODB-X509"), "gssapiServiceName"),
    (Rule::Refused("remove it; encrypted fields are passed on as they are"), "autoEncryption"),
    (Rule::Refused("remove it; commands outside the Stable API are needed"), "serverApi"),
];

/// The option's usual spelling, and its rule.
pub(crate) fn find(key: &str) -> Option<(&'static str, Rule)> {
    all().find(|(name, _)| name.eq_ignore_ascii_case(key))
}

/// The option that `key` may be a misspelling of.
pub(crate) fn similar(key: &str) -> Option<&'static str> {
    let similarity = |name: &str| strsim::jaro_winkler(&name.to_lowercase(), &key.to_lowercase());
    let best = all().map(|(name, _)| name).max_by(|a, b| similarity(a).total_cmp(&similarity(b)));
    best.filter(|name| similarity(name) > 0.9)
}

fn all() -> impl Iterator<Item = (&'static str, Rule)> {
    RULES.iter().flat_map(|(rule, names)| names.split_whitespace().map(|name| (name, *rule)))
}
