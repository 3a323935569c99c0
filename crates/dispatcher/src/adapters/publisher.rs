//! Where a feed publishes.

use dispatcher_config::{Finding, Layers, PublisherConfig, Section, Target};
use dispatcher_core::{Encoder, Fault, Publisher, Settings, Source, Store};
use dispatcher_runtime::Dispatcher;

use super::features::missing_feature;

/// Makes an enum of the publishers' configs, whose methods call those of [`PublisherConfig`].
macro_rules! publishers {
    ($($name:literal => $variant:ident($config:ty),)+) => {
        /// A value of the key `publisher`.
        #[derive(Clone, Copy, PartialEq, Eq, serde::Deserialize)]
        pub(crate) enum PublisherName {
            $(#[serde(rename = $name)] $variant,)+
        }

        #[derive(Clone)]
        pub(crate) enum AnyPublisherConfig {
            $(#[cfg(feature = $name)] $variant(Box<$config>),)+
        }

        /// The Cargo features that this build has.
        pub fn features() -> Vec<&'static str> {
            let all = [
                ("changestream", cfg!(feature = "changestream")),
                ("oplog", cfg!(feature = "oplog")),
                $(($name, cfg!(feature = $name)),)+
                ("store-mongo", cfg!(feature = "store-mongo")),
                ("store-file", cfg!(feature = "store-file")),
                ("tls", cfg!(feature = "tls")),
                ("aws-auth", cfg!(feature = "aws-auth")),
            ];
            all.into_iter().filter_map(|(name, is_on)| is_on.then_some(name)).collect()
        }

        #[allow(unreachable_patterns, reason = "a build may have only one publisher")]
        impl AnyPublisherConfig {
            pub(crate) fn declare(layers: Layers) -> Layers {
                $(#[cfg(feature = $name)] let layers = <$config>::declare(layers);)+
                layers
            }

            pub(crate) fn read<'a>(
                name: PublisherName,
                feed: &Section,
                mut earlier: impl Iterator<Item = &'a Self>,
            ) -> Result<Self, Fault> {
                match name {$(
                    #[cfg(feature = $name)]
                    PublisherName::$variant => {
                        let earlier = earlier.find_map(|other| match other {
                            Self::$variant(config) => Some(&**config),
                            _ => None,
                        });
                        Ok(Self::$variant(Box::new(<$config>::read(feed, earlier)?)))
                    }
                    PublisherName::$variant => Err(missing_feature(feed, "publisher", $name)),
                )+}
            }

            pub(crate) fn destination(&self) -> &str {
                match *self {$(#[cfg(feature = $name)] Self::$variant(ref config) => config.destination(),)+}
            }

            pub(crate) fn uses_stdout(&self) -> bool {
                match *self {$(#[cfg(feature = $name)] Self::$variant(_) => <$config>::USES_STDOUT,)+}
            }

            /// The config with which a command publishes to `target` beside the feed.
            pub(crate) fn for_resending(&self, target: &Target) -> Self {
                match (self, target) {
                    #[cfg(all(feature = "amqp", feature = "stream"))]
                    (Self::Stream(config), Target::Exchange(_) | Target::Queue(_)) => {
                        Self::Amqp(dispatcher_adapter_amqp::AmqpConfig::without_exchange(config.amqp()).into())
                    }
                    $(#[cfg(feature = $name)] (Self::$variant(config), _) => Self::$variant(config.for_resending().into()),)+
                    _ => self.clone(),
                }
            }

            /// Fails if the config is incomplete.
            pub(crate) fn validate(&self, feed: &str) -> Result<(), Fault> {
                match *self {$(#[cfg(feature = $name)] Self::$variant(ref config) => config.build(feed, &Target::Feed).map(drop),)+}
            }

            pub(crate) fn dispatcher(
                &self,
                (feed, target): (&str, &Target),
                source: impl Source,
                store: impl Store,
                encoder: impl Encoder,
            ) -> Result<Dispatcher, Fault> {
                match *self {$(
                    #[cfg(feature = $name)]
                    Self::$variant(ref config) => {
                        Ok(Dispatcher::new(source, config.build(feed, target)?, store, encoder))
                    }
                )+}
            }

            pub(crate) async fn check(
                &self,
                (feed, target): (&str, &Target),
                uses_routing_keys: bool,
                check: PublisherCheck<'_>,
            ) -> Result<Option<Finding>, Fault> {
                match *self {$(
                    #[cfg(feature = $name)]
                    Self::$variant(ref config) => {
                        let mut publisher = config.build(feed, target)?;
                        if uses_routing_keys {
                            publisher.expect_routing_keys();
                        }
                        Ok(match check {
                            PublisherCheck::Server => config.check_server(publisher).await,
                            PublisherCheck::Feed(settings) => config.check_feed(publisher, settings).await,
                            PublisherCheck::Target => config.check_target(publisher, target).await.map(|()| None)?,
                        })
                    }
                )+}
            }
        }
    };
}

// Each name is both a value of the key `publisher` and a Cargo feature.
publishers! {
    "amqp" => Amqp(dispatcher_adapter_amqp::AmqpConfig),
    "stream" => Stream(dispatcher_adapter_rabbitmq_stream::StreamConfig),
    "stdout" => Stdout(dispatcher_adapter_stdout::StdoutConfig),
}

#[expect(clippy::derivable_impls, reason = "the macro makes the enum")]
impl Default for PublisherName {
    fn default() -> Self {
        Self::Amqp
    }
}

/// One of the checks of [`PublisherConfig`].
pub(crate) enum PublisherCheck<'a> {
    Server,
    Feed(&'a Settings),
    Target,
}
