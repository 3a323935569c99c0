//! Many tenants' feeds: discovery, central state, reloads, control, balance and idle feeds.

mod balance;
mod central_state;
mod control;
mod discovery;
mod idle;
mod instances;
mod isolation;
mod reload;
mod site;
mod under_faults;
