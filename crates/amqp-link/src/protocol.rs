//! The two protocols that a RabbitMQ URI can name.

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Protocol {
    Amqp,
    Stream,
}

impl Protocol {
    pub(crate) fn scheme(self, secure: bool) -> &'static str {
        match (self, secure) {
            (Self::Amqp, false) => "amqp",
            (Self::Amqp, true) => "amqps",
            (Self::Stream, false) => "rabbitmq-stream",
            (Self::Stream, true) => "rabbitmq-stream+tls",
        }
    }

    pub(crate) fn standard_port(self, secure: bool) -> u16 {
        match (self, secure) {
            (Self::Amqp, false) => 5672,
            (Self::Amqp, true) => 5671,
            (Self::Stream, false) => 5552,
            (Self::Stream, true) => 5551,
        }
    }
}
